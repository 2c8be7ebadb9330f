#include "launcher/monitor/rank_groups.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <span>

#include "common/strings.h"
#include "common/text.h"

namespace hvd {

std::string seconds_text(double seconds) {
  return cat(std::lround(seconds), " s");
}

std::string describe_ranks(const std::vector<int>& ranks) {
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] - 1 == ranks[last]) ++last;
    runs.push_back(first == last ? cat(ranks[first]) : cat(ranks[first], '-', ranks[last]));
  }
  return cat(ranks.size() == 1 ? "rank " : "ranks ", some_of(runs));
}

std::string describe_ranks(const std::vector<int>& ranks, const Placement& placement) {
  std::vector<std::string> hosts;
  std::set<std::string> named;
  for (const int rank : ranks) {
    const std::string& host = placement.host_names[placement.slots[rank].host];
    if (named.insert(host).second) hosts.push_back(host);
  }
  return cat(describe_ranks(ranks), " on ", some_of(hosts));
}

void RankGroups::add(int rank, const std::string& text, const std::string& detail) {
  const auto [entry, is_new] = index_.emplace(text, groups_.size());
  if (is_new) groups_.push_back({text + detail, {}});
  std::vector<int>& ranks = groups_[entry->second].ranks;
  const auto place = std::ranges::lower_bound(ranks, rank);
  if (place == ranks.end() || *place != rank) ranks.insert(place, rank);
}

std::string RankGroups::lines(const Placement& placement, size_t max_groups) const {
  std::string text;
  for (const Group& group : std::span(groups_).first(std::min(groups_.size(), max_groups))) {
    text += cat("\n  ", describe_ranks(group.ranks, placement), group.text);
  }
  if (groups_.size() > max_groups) text += cat("\n  and ", groups_.size() - max_groups, " more");
  return text;
}

}  // namespace hvd
