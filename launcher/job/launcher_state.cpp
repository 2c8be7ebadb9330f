#include "launcher/job/launcher_state.h"

#include <algorithm>
#include <tuple>
#include <type_traits>

#include "agent/gpus.h"
#include "common/wire.h"
#include "proto/greeting.h"

namespace hvd {
namespace {

// Each of these binds all the members, so a struct that gains one fails to compile here.

auto fields(Host& value) {
  auto& [name, slots, user, port, gpus, role, node] = value;
  return std::tie(name, slots, user, port, gpus, role, node);
}

auto fields(PortRange& value) {
  auto& [first, last] = value;
  return std::tie(first, last);
}

auto fields(NodeRange& value) {
  auto& [min, max] = value;
  return std::tie(min, max);
}

auto fields(Endpoint& value) {
  auto& [host, port] = value;
  return std::tie(host, port);
}

auto fields(StreamSet& value) {
  auto& [mask, masks] = value;
  return std::tie(mask, masks);
}

auto fields(JobSpec::Nodes& value) {
  auto& [standalone, count, ranks, rank, address, port, backend, endpoint, id, local_address] =
      value;
  return std::tie(standalone, count, ranks, rank, address, port, backend, endpoint, id,
                  local_address);
}

auto fields(JobSpec::Torchrun& value) {
  auto& [role, is_module, no_python, virtual_rank, is_host, join_timeout, last_call, secret_file] =
      value;
  return std::tie(role, is_module, no_python, virtual_rank, is_host, join_timeout, last_call,
                  secret_file);
}

auto fields(JobSpec::Software& value) {
  auto& [conda, venv, expect] = value;
  return std::tie(conda, venv, expect);
}

auto fields(JobSpec::BurnIn& value) {
  auto& [enabled, threshold] = value;
  return std::tie(enabled, threshold);
}

auto fields(JobSpec::Connect& value) {
  auto& [via, port, identity, credentials, arguments, command, hvdrun, timeout] = value;
  return std::tie(via, port, identity, credentials, arguments, command, hvdrun, timeout);
}

auto fields(JobSpec::Network& value) {
  auto& [interfaces, ports] = value;
  return std::tie(interfaces, ports);
}

auto fields(JobSpec::Output& value) {
  auto& [directory, timestamps, prefix, ranks, local_ranks, logs, redirects, tee, tee_prefix] =
      value;
  return std::tie(directory, timestamps, prefix, ranks, local_ranks, logs, redirects, tee,
                  tee_prefix);
}

auto fields(JobSpec::Elastic::Cooldown& value) {
  auto& [shortest, longest] = value;
  return std::tie(shortest, longest);
}

auto fields(JobSpec::Elastic& value) {
  auto& [script, min_np, max_np, timeout, reset_limit, cooldown, drop_stragglers] = value;
  return std::tie(script, min_np, max_np, timeout, reset_limit, cooldown, drop_stragglers);
}

auto fields(JobSpec& value) {
  auto& [name, command, np, hosts, spare_hosts, slots, oversubscribe, queue, workdir,
         workdir_required, sync, env, torch_env, settings, inject, nodes, torchrun, is_per_node,
         software, burn_in, connect, network, output, elastic, bind, grace_period, failure_timeout,
         orphan_timeout, restarts, reboot_timeout, warm_start, on_event, metrics, straggler_time] =
      value;
  return std::tie(name, command, np, hosts, spare_hosts, slots, oversubscribe, queue, workdir,
                  workdir_required, sync, env, torch_env, settings, inject, nodes, torchrun,
                  is_per_node, software, burn_in, connect, network, output, elastic, bind,
                  grace_period, failure_timeout, orphan_timeout, restarts, reboot_timeout,
                  warm_start, on_event, metrics, straggler_time);
}

auto fields(resume::Session& value) {
  auto& [name, token] = value;
  return std::tie(name, token);
}

auto fields(AgentAddress& value) {
  auto& [host, connect, session, local, ranks, has_succeeded] = value;
  return std::tie(host, connect, session, local, ranks, has_succeeded);
}

auto fields(LauncherState& value) {
  auto& [id, spec, machine, directory, variables, epoch, restarts, resizes, first_size, size,
         agents, lost_agents] = value;
  return std::tie(id, spec, machine, directory, variables, epoch, restarts, resizes, first_size,
                  size, agents, lost_agents);
}

template <typename T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;
template <typename T>
concept Map = requires { typename T::mapped_type; };

template <typename T>
void encode(WireWriter& out, T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    out.bytes(value);
  } else if constexpr (std::is_same_v<T, double>) {
    out.real(value);
  } else if constexpr (std::is_scalar_v<T>) {
    out.number(static_cast<uint64_t>(value));
  } else if constexpr (Optional<T>) {
    out.number(value ? 1 : 0);
    if (value) encode(out, *value);
  } else if constexpr (Map<T>) {
    out.number(value.size());
    for (std::pair<typename T::key_type, typename T::mapped_type> entry : value) {
      encode(out, entry.first);
      encode(out, entry.second);
    }
  } else if constexpr (std::ranges::range<T>) {
    out.number(value.size());
    for (auto& item : value) encode(out, item);
  } else {
    std::apply([&out](auto&... each) { (encode(out, each), ...); }, fields(value));
  }
}

template <typename T>
void decode(WireReader& in, T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    value = in.bytes();
  } else if constexpr (std::is_same_v<T, double>) {
    value = in.real();
  } else if constexpr (std::is_same_v<T, Via>) {
    const int number = in.index();
    if (number > static_cast<int>(Via::node)) fail(ErrorKind::system, "there is no such route");
    value = static_cast<Via>(number);
  } else if constexpr (std::is_scalar_v<T>) {
    value = static_cast<T>(in.number());
  } else if constexpr (Optional<T>) {
    if (in.number() != 0) decode(in, value.emplace(typename T::value_type{}));
  } else if constexpr (Map<T>) {
    for (size_t left = in.count(); left > 0; --left) {
      typename T::key_type key{};
      decode(in, key);
      decode(in, value[key]);
    }
  } else if constexpr (std::ranges::range<T>) {
    for (size_t left = in.count(); left > 0; --left) decode(in, value.emplace_back());
  } else {
    std::apply([&in](auto&... each) { (decode(in, each), ...); }, fields(value));
  }
}

std::string header() {
  return cat("hvdrun ", HVDRUN_VERSION, " (protocol ", kProtocolVersion, ")\n");
}

}  // namespace

Environment route_variables_of(const Environment& environment) {
  Environment variables;
  for (const char* name :
       {"SLURM_JOB_ID", "SLURM_CONF", "SLURM_CLUSTER_NAME", "HVDRUN_CREDENTIALS", "KUBECONFIG"}) {
    if (environment.contains(name)) variables[name] = environment.at(name);
  }
  return variables;
}

std::string format_launcher_state(LauncherState state) {
  // A host's own list of GPUs hides this one from its agent.
  for (auto& [name, value] : state.spec.env) {
    if (name != kVisibleGpus) value.clear();
  }
  std::string bytes = header();
  WireWriter out(bytes);
  encode(out, state);
  return bytes;
}

LauncherState parse_launcher_state(std::string_view bytes) {
  const std::string expected = header();
  if (!bytes.starts_with(expected)) {
    const std::string_view line = bytes.substr(0, std::min<size_t>(bytes.find('\n'), 80));
    if (!line.starts_with("hvdrun ")) fail(ErrorKind::system, "it is not a launcher's state");
    fail(ErrorKind::system, "the job runs under ", line,
         ", and only that version can take it over");
  }
  WireReader in(bytes.substr(expected.size()));
  LauncherState state;
  decode(in, state);
  const auto has_no_route = [](const AgentAddress& agent) {
    const Via via = agent.connect.via;
    return via == Via::unset || via == Via::node ||
           (via == Via::command && agent.connect.command.empty());
  };
  if (!in.done() || std::ranges::any_of(state.agents, has_no_route) ||
      std::ranges::any_of(state.lost_agents, has_no_route)) {
    fail(ErrorKind::system, "it is not a launcher's state");
  }
  return state;
}

}  // namespace hvd
