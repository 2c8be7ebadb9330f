#include "launcher/monitor/torch_calls.h"

#include <algorithm>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/monitor/rank_groups.h"
#include "launcher/monitor/stack_view.h"

namespace hvd {
namespace {

using pb::WorkerSample;

std::string describe_group(const pb::TorchCall& call) {
  if (call.unknown_group()) return "";
  if (call.members().empty() || call.description() == "default_pg") return " in the default group";
  std::vector<int> members(call.members().begin(), call.members().end());
  std::ranges::sort(members);
  return cat(" in the group ", call.description().empty() ? "" : call.description() + ' ', "of ",
             describe_ranks(members));
}

std::string busy_with(const WorkerSample& sample) {
  const pb::Stack* const stack = main_stack(sample);
  if (sample.uninterruptible()) return "blocked in the kernel, as by a disk or file server";
  if (sample.torch().holds_gil()) return "holding the GIL in native code";
  if (stack == nullptr || stack->frames().empty()) return "";
  if (has_frame_in(*stack, "<frozen importlib")) return "in an import";
  if (has_frame_in(*stack, "/utils/data/dataloader.py")) return "waiting for its data loader";
  return "";
}

}  // namespace

bool is_transfer(const TorchOperation& operation) {
  return operation.name().starts_with("send") || operation.name().starts_with("recv");
}

bool take_same_turn(const TorchOperation& one, const TorchOperation& other) {
  const pb::TorchCall& a = one.call();
  const pb::TorchCall& b = other.call();
  if (!one.has_call() || !other.has_call() || is_transfer(one) || is_transfer(other)) return false;
  return a.sequence() == b.sequence() && a.group() == b.group() &&
         std::ranges::equal(a.members(), b.members());
}

// A root is known only of a call that blocks.
bool agree(const TorchOperation& one, const TorchOperation& other) {
  const pb::TorchCall& a = one.call();
  const pb::TorchCall& b = other.call();
  return one.name() == other.name() && a.shapes() == b.shapes() &&
         (a.peers().empty() || b.peers().empty() || a.peers(0) == b.peers(0));
}

std::string describe_call(const TorchOperation& operation) {
  const pb::TorchCall& call = operation.call();
  const std::string& name = operation.name();
  const std::string peer = call.peers().empty() ? "any rank" : cat("rank ", call.peers(0));
  if (is_transfer(operation)) return cat(name, name.starts_with("send") ? " to " : " from ", peer);
  if (name == "init_process_group") return name;
  std::vector<std::string> details;
  if (!call.shapes().empty()) details.push_back(call.shapes());
  if (!call.peers().empty()) details.push_back("root " + peer);
  return cat(name, call.sequence() == 0 ? "" : cat(" #", call.sequence()),
             details.empty() ? "" : cat(" (", join(details), ')'), describe_group(call));
}

std::string describe_activity(const WorkerSample& sample) {
  const std::string busy = busy_with(sample);
  std::string text = "busy elsewhere";
  if (sample.phase() == WorkerSample::SHUT_DOWN)
    text = "has left its process group, but has not exited";
  if (!sample.has_torch()) text = "has not called init_process_group";
  if (sample.has_torch() && sample.phase() == WorkerSample::BEFORE_INIT) {
    text = "has failed in init_process_group, and gone on";
  }
  if (!sample.torch().raised().empty()) {
    text = cat("has raised ", in_quotes(sample.torch().raised()), ", but has not exited");
  }
  if (sample.stopped()) return "stopped by a signal or a debugger" + user_line(sample);
  const pb::Stack* const stack = main_stack(sample);
  if (stack != nullptr && has_frame_in(*stack, "/_hvdrun/debugger.py")) text = "at a breakpoint";
  return cat(text, busy.empty() ? "" : ", ", busy, user_line(sample));
}

// The two stacks part in one frame. The rank has left a loop if it is further down in that frame,
// and the other is in a loop that ends above that, or in a function that it has called there.
LeftLoop left_loop(const WorkerSample& rank, const WorkerSample& other) {
  if (main_stack(rank) == nullptr || main_stack(other) == nullptr) return {};
  const auto& own = main_stack(rank)->frames();
  const auto& others = main_stack(other)->frames();
  const auto in_one_function = [](const auto& a, const auto& b) {
    return a.file() == b.file() && a.function() == b.function();
  };
  const auto [ahead, behind] = std::mismatch(
      own.rbegin(), own.rend(), others.rbegin(), others.rend(),
      [&](const auto& a, const auto& b) { return in_one_function(a, b) && a.line() == b.line(); });
  if (ahead == own.rend() || behind == others.rend()) return {};
  if (!in_one_function(*ahead, *behind) || ahead->line() < behind->line()) return {};
  LeftLoop left{.inside_another = std::any_of(
                    own.rbegin(), ahead, [](const auto& frame) { return !frame.loops().empty(); })};
  for (auto frame = behind; frame != others.rend(); ++frame) {
    for (const pb::Stack::Loop& loop : frame->loops()) {
      if (frame == behind && loop.last_line() >= ahead->line()) {
        left.inside_another = true;
      } else if (frame == behind || left.place.empty()) {
        left.place = cat(frame->file(), ':', loop.first_line());
      }
    }
  }
  return left;
}

}  // namespace hvd
