#include "launcher/job/resolve_torchrun.h"

#include <algorithm>

#include "agent/cores.h"
#include "agent/gpus.h"
#include "common/address.h"
#include "common/strings.h"
#include "config/job/torchrun_values.h"
#include "config/text/values.h"

namespace hvd {
namespace {

constexpr int kStaticPort = 29500;
constexpr int kC10dPort = 29400;

int count_own_ranks(const JobSpec& spec, const Environment& environment) {
  const std::string& text = spec.nodes.ranks;
  if (text.empty()) return spec.slots_per_host.value_or(1);
  if (const auto number = parse_integer(text)) return static_cast<int>(*number);
  Environment workers = spec.env;
  workers.merge(Environment(environment));
  const Gpus gpus = text == "cpu" ? Gpus{} : find_gpus(workers);
  if (gpus.count > 0) return gpus.count;
  if (text == "gpu" || gpus.driver_broken) {
    reject("--nproc-per-node ", text, ": this node has no GPU to use (", gpus.driver, ')');
  }
  return std::min(usable_cpus(find_processors(allowed_cpus())), kMaxRanksPerHost);
}

void resolve_endpoint(JobSpec::Nodes& nodes) {
  const bool is_static = nodes.backend != "c10d";
  if (nodes.endpoint.host.empty()) {
    nodes.endpoint = {nodes.master_address.empty() ? "127.0.0.1" : nodes.master_address,
                      nodes.master_port};
  }
  if (nodes.endpoint.port == 0) nodes.endpoint.port = is_static ? kStaticPort : kC10dPort;
  if (is_static) nodes.rank = nodes.rank.value_or(0);
}

// One hvdrun starts all hosts, and the options only say how many ranks each of them gets.
void resolve_with_hosts(JobSpec& spec) {
  const JobSpec::Nodes& nodes = spec.nodes;
  if (nodes.ranks == "cpu" || nodes.ranks == "auto") {
    reject("--nproc-per-node ", nodes.ranks,
           " describes one node; with -np or hosts, give a number or gpu");
  }
  const auto ranks = parse_integer(nodes.ranks);
  if (ranks) spec.slots_per_host = static_cast<int>(*ranks);
  if (ranks && spec.np && spec.np != ranks && spec.hosts.empty() && !spec.elastic.wanted()) {
    reject("-np ", *spec.np, " contradicts --nproc-per-node ", *ranks, "; give one of them");
  }
  if (nodes.count.max <= 1) return;
  if (spec.elastic.discovery_script.empty() || !ranks) {
    reject(
        "--nnodes is for one hvdrun on each node, without -np, -H or --min-np; or give it with a "
        "discovery script and a number for --nproc-per-node");
  }
  const auto to_ranks = [&](int count) {
    return static_cast<int>(std::min<int64_t>(count * *ranks, kMaxRanks));
  };
  spec.elastic.min_np = spec.elastic.min_np.value_or(to_ranks(nodes.count.min));
  spec.elastic.max_np = spec.elastic.max_np.value_or(to_ranks(nodes.count.max));
}

}  // namespace

void resolve_torchrun(JobSpec& spec, const Environment& environment) {
  if (spec.torchrun.module && spec.torchrun.no_python) reject("--module excludes --no-python");
  if (!spec.is_like_torchrun()) return;
  JobSpec::Nodes& nodes = spec.nodes;
  spec.torch_env = spec.sets_torch_env();
  if (nodes.standalone && nodes.count.min > 1)
    reject("--standalone excludes --nnodes ", to_text(nodes.count));
  if (nodes.standalone) nodes.count = {};
  spec.is_per_node = spec.hosts.empty() && !spec.np && !spec.elastic.wanted();
  if (!spec.is_per_node) return resolve_with_hosts(spec);

  const int max_nodes = std::max(nodes.count.max, 1);
  const bool is_static = nodes.backend != "c10d" && !nodes.standalone;
  if (is_static && nodes.count.max != 1 && nodes.rank >= max_nodes) {
    reject("--node-rank ", *nodes.rank, " is not below --nnodes ", max_nodes);
  }
  spec.output.prefix = false;
  spec.hosts = {{.name = max_nodes > 1 ? host_name() : "localhost",
                 .slots = count_own_ranks(spec, environment),
                 .role = spec.torchrun.role}};
  if (max_nodes == 1) {
    // One node meets nobody. The static back end's endpoint is then where its ranks meet.
    if (!is_static || !nodes.endpoint.host.empty()) {
      nodes.master_address = is_static ? nodes.endpoint.host : "";
      nodes.master_port = is_static ? nodes.endpoint.port : 0;
    }
    return;
  }
  resolve_endpoint(nodes);
  spec.connect.via = Via::ssh;  // The node's own agent is a child process, in no step of its own.
}

}  // namespace hvd
