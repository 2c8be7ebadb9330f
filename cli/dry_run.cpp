#include "cli/dry_run.h"

#include "agent/gpus.h"
#include "common/strings.h"
#include "common/text.h"
#include "config/job/job_file.h"
#include "launcher/hosts/connector.h"
#include "launcher/policy/placement.h"
#include "launcher/policy/worker_environment.h"

namespace hvd {
namespace {

std::string rank_range(const std::vector<int>& ranks) {
  if (ranks.empty()) return "none";
  return ranks.size() == 1 ? cat(ranks[0]) : cat(ranks.front(), '-', ranks.back());
}

}  // namespace

std::string dry_run_text(const JobSpec& spec) {
  if (spec.is_per_node) {
    JobSpec without_hosts = spec;
    without_hosts.hosts.clear();
    return cat("# ", counted(spec.hosts[0].slots.value(), "rank"), " on this node.\n",
               format_job_file(without_hosts));
  }
  if (spec.elastic.wanted()) {
    return cat("# An elastic job, which starts once it has ", counted(spec.np.value(), "slot"),
               ".\n", format_job_file(spec));
  }
  std::vector<int> gpus(spec.hosts.size());
  std::vector<std::string> remote;
  for (size_t i = 0; i < spec.hosts.size(); ++i) {
    const Host& host = spec.hosts[i];
    if (host.slots) continue;
    if (!is_own_name(host)) {
      remote.push_back(host.name);
      continue;
    }
    Environment environment = job_variables(spec, host);
    environment.merge(current_environment());
    gpus[i] = find_gpus(environment).count;
  }
  const Placement placement = place(spec, gpus);
  std::vector<std::vector<std::string>> rows{{"#", "HOST", "RANKS"}};
  for (size_t i = 0; i < spec.hosts.size(); ++i) {
    rows.push_back({"#", spec.hosts[i].name, rank_range(placement.ranks_on[i])});
  }
  std::string text = cat("# ", counted(placement.size(), "rank"), ":\n", format_table(rows));
  if (!placement.warning.empty()) text += cat("# ", placement.warning, '\n');
  if (!remote.empty()) {
    text += cat("# This assumes no GPUs on ", some_of(remote), "; hvdrun check counts them.\n");
  }
  return text + format_job_file(spec);
}

}  // namespace hvd
