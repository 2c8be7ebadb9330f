#include "launcher/node/command_filter.h"

#include <algorithm>
#include <set>

#include "common/error.h"
#include "common/strings.h"
#include "config/job/torchrun_values.h"
#include "proto/variables.h"

namespace hvd {
namespace {

// clang-format off
constexpr std::string_view kNumbers[] = {
    "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE", "HOROVOD_CROSS_RANK",
    "HOROVOD_CROSS_SIZE", "HOROVOD_GLOO_TIMEOUT_SECONDS", "HVDRUN_ATTEMPT", "RANK", "WORLD_SIZE",
    "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK", "ROLE_RANK",
    "ROLE_WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCH_NCCL_ASYNC_ERROR_HANDLING"};
constexpr std::string_view kNames[] = {
    "HOROVOD_HOSTNAME", "HVDRUN_JOB_ID", "TORCHELASTIC_RUN_ID", "MASTER_ADDR", "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME"};
// clang-format on

[[noreturn]] void refuse(const std::string& what) {
  fail(ErrorKind::system, "the launcher has sent ", what, ", which a node does not take");
}

// A script may put a value in a path or a command line, so none can be "..", an option or a path.
bool is_name_list(std::string_view value) {
  if (value.starts_with('=')) value.remove_prefix(1);
  return std::ranges::all_of(split(value, ','), [](const std::string& name) {
    return is_plain_name(name) && !name.starts_with('-') && !name.starts_with('.');
  });
}

void check_variables(const Variables& variables) {
  for (const pb::Variable& variable : variables) {
    const bool is_allowed =
        std::ranges::count(kNumbers, variable.name()) > 0
            ? parse_real(variable.value()) >= 0
            : std::ranges::count(kNames, variable.name()) > 0 && is_name_list(variable.value());
    if (!is_allowed)
      refuse("the variable " + in_quotes(cat(variable.name(), '=', variable.value())));
  }
}

void filter_start(pb::Start& start, const JobSpec& spec) {
  const int slots = spec.hosts[0].slots.value();
  if (start.call() || start.workers_size() != slots) refuse("other workers than the node's own");
  check_variables(start.defaults());
  std::set<int> ids;
  int local_rank = 0;
  for (const pb::Start::Worker& worker : start.workers()) {
    const bool is_in_order = worker.local_rank() == local_rank++ && ids.insert(worker.id()).second;
    if (!is_in_order || worker.takes_input()) refuse("other workers than the node's own");
    check_variables(worker.variables());
  }
  start.set_bind(spec.bind);
  start.set_max_local_workers(std::clamp(start.max_local_workers(), slots, kMaxRanks));
}

}  // namespace

pb::Command filter_command(pb::Command command, const JobSpec& spec) {
  switch (command.kind_case()) {
    case pb::Command::kStart:
      filter_start(*command.mutable_start(), spec);
      return command;
    case pb::Command::kAbort:
      command.set_abort(printable(command.abort()));
      return command;
    case pb::Command::kProbe:
    case pb::Command::kDeliver:
    case pb::Command::kSignal:
    case pb::Command::kSampleRequest:
    case pb::Command::kTraceRequest:
    case pb::Command::kHoldTimeouts:
    case pb::Command::kSnapshots:
    case pb::Command::kFinish:
      return command;
    default:
      refuse("a command to run, or input for it");
  }
}

std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  return text;
}

}  // namespace hvd
