// Says one thing of many ranks once, so that a report on a thousand ranks is still a few lines.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "launcher/policy/placement.h"

namespace hvd {

std::string seconds_text(double seconds);
// Returns "rank 2" or "ranks 0-3, 7". The ranks are in order.
std::string describe_ranks(const std::vector<int>& ranks);
// Returns "rank 2 on a" or "ranks 0-3, 7 on a, b".
std::string describe_ranks(const std::vector<int>& ranks, const Placement& placement);

// Groups the ranks that have the same text, in order of first appearance.
class RankGroups {
 public:
  // `detail` is the first member's, such as a time, and does not tell groups apart.
  void add(int rank, const std::string& text, const std::string& detail = "");
  [[nodiscard]] bool empty() const { return groups_.empty(); }
  // Each group gets a line end, its ranks and its text.
  [[nodiscard]] std::string lines(const Placement& placement, size_t max_groups = 6) const;

 private:
  struct Group {
    std::string text;
    std::vector<int> ranks;
  };

  std::vector<Group> groups_;
  std::map<std::string, size_t> index_;
};

}  // namespace hvd
