// Warns once if a job's hosts differ in their versions of Python, a framework or NCCL. An agent
// looks for those after it has started its workers, so the launch does not wait.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/process.h"
#include "config/job_spec.h"

namespace hvd {

// The names of hosts, by the version that they have of one thing.
using HostsByVersion = std::map<std::string, std::vector<std::string>>;
// Returns "2.4 on a, b; 2.5 on c".
std::string describe_versions(const HostsByVersion& hosts);

class VersionCheck {
 public:
  // Returns whether the host is to be asked, and then expects its answer.
  bool ask(const JobSpec& spec, const Host& host);
  // These two return the warning, once no other answer is expected.
  std::optional<std::string> answered(const Host& host, Environment versions);
  // The host's agent is done with an attempt, or is lost.
  std::optional<std::string> closed(const Host& host, bool is_lost);

 private:
  struct Answer {
    std::string host_name;
    Environment versions;
  };

  std::optional<std::string> compare();

  std::set<std::string> awaited_;  // These two are by key.
  std::map<std::string, Answer> answers_;
  bool has_news_ = false;
  bool has_warned_ = false;
};

}  // namespace hvd
