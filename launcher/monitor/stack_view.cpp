#include "launcher/monitor/stack_view.h"

#include <algorithm>
#include <cstdint>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/history/json.h"
#include "launcher/monitor/rank_groups.h"

namespace hvd {
namespace {

using Frame = pb::Stack::Frame;
using Frames = std::vector<const Frame*>;

constexpr size_t kMaxReportedLines = 14;
constexpr size_t kMaxReportedStacks = 8;

bool is_in_package(const Frame* frame) {
  return contains(frame->file(), "-packages/");
}

bool is_standard(const Frame* frame) {
  return frame->file().starts_with("<frozen ") ||
         (contains(frame->file(), "/lib/python3.") && !is_in_package(frame)) ||
         (contains(frame->file(), "/lib64/python3.") && !is_in_package(frame));
}

bool is_library(const Frame* frame) {
  return is_in_package(frame) || is_standard(frame);
}

// Leaves out Python's import machinery, and what hvdrun has loaded into the worker.
Frames visible_frames(const pb::Stack& stack) {
  Frames frames;
  for (const Frame& frame : stack.frames()) {
    if (frame.file().starts_with("<frozen importlib") || contains(frame.file(), "/_hvdrun/"))
      continue;
    frames.push_back(&frame);
  }
  return frames;
}

// The user's code may be an installed package too.
const Frame* user_frame(const Frames& frames) {
  auto found = std::ranges::find_if_not(frames, is_library);
  if (found != frames.end()) return *found;
  found = std::ranges::find_if_not(frames, [](const Frame* frame) {
    return is_standard(frame) || contains(frame->file(), "/torch/") ||
           contains(frame->file(), "/horovod/");
  });
  return found == frames.end() ? nullptr : *found;
}

std::string frame_line(const Frame* frame, const Frame* users) {
  return cat(frame == users ? "\n  > " : "\n    ", "File \"", frame->file(), "\", line ",
             frame->line(), " in ", frame->function());
}

std::string whole_stack(const pb::Stack& stack) {
  const Frames frames = visible_frames(stack);
  const Frame* const users = user_frame(frames);
  std::string text;
  for (const Frame* frame : frames) text += frame_line(frame, users);
  return text;
}

// Of each long run of libraries' frames, this keeps where it ends up and where it was entered.
std::string short_stack(const pb::Stack& stack) {
  Frames frames = visible_frames(stack);
  // Our own calls below the one that the script made would crowd out the script's.
  const auto is_ours = [](const Frame* frame) {
    return contains(frame->file(), "/horovod/common/_");
  };
  while (frames.size() > 1 && is_ours(frames[0]) && is_ours(frames[1]))
    frames.erase(frames.begin());
  const Frame* const users = user_frame(frames);
  std::vector<std::string> lines;
  for (auto next = frames.begin(); next != frames.end();) {
    const auto end = std::find_if(next, frames.end(), [&](const Frame* frame) {
      return frame == users || !is_library(frame);
    });
    lines.push_back(frame_line(*next, users));
    if (end - next > 3) {
      lines.push_back(cat("\n    ... ", end - next - 2, " more frames of libraries"));
      next = end - 1;
    } else {
      ++next;
    }
  }
  if (lines.size() > kMaxReportedLines) {
    lines.resize(kMaxReportedLines);
    lines.back() = "\n    ...";
  }
  return join(lines, "");
}

bool is_loader(const pb::Stack& stack) {
  return has_frame_in(stack, "/data/_utils/worker.py");
}

// An idle process of a data loader, or of multiprocessing itself, is not what a rank waits for.
bool is_busy_child(const pb::Stack& stack) {
  if (!stack.in_child()) return false;
  const Frames frames = visible_frames(stack);
  const auto found = std::ranges::find_if_not(frames, is_standard);
  return found != frames.end() && (*found)->file() != "<string>" &&
         (*found)->function() != "_worker_loop";
}

// A forked process still has the frames of its parent, which end where it was started.
pb::Stack without_parents_frames(pb::Stack stack) {
  const auto& frames = stack.frames();
  const auto start = std::ranges::find_if(frames, [](const Frame& frame) {
    return frame.function() == "_bootstrap" &&
           frame.file().ends_with("/multiprocessing/process.py");
  });
  stack.mutable_frames()->erase(start, frames.end());
  return stack;
}

std::string heading(const pb::Stack& stack) {
  std::string text;
  if (stack.in_child()) text = is_loader(stack) ? ", a data loader's process" : ", a child process";
  if (stack.is_main()) return text + ':';
  return cat(text,
             stack.thread_name().empty() ? ", another thread" : ", thread " + stack.thread_name(),
             ':');
}

Json stack_json(const pb::Stack& stack) {
  Json frames = Json::array();
  for (const Frame& frame : stack.frames()) {
    frames.push_back(
        {{"file", frame.file()}, {"line", frame.line()}, {"function", frame.function()}});
  }
  return {{"pid", stack.pid()},
          {"child", stack.in_child()},
          {"thread", stack.thread() == 0 ? Json() : Json(stack.thread())},
          {"name", or_null(stack.thread_name())},
          {"main", stack.is_main()},
          {"frames", std::move(frames)}};
}

std::string problem_of(const RankSamples& rank) {
  return rank.latest ? rank.latest->stack_problem() : "it " + rank.absence;
}

}  // namespace

const pb::Stack* main_stack(const pb::WorkerSample& sample) {
  const bool has_one = !sample.stacks().empty() && !sample.stacks(0).in_child();
  return has_one ? &sample.stacks(0) : nullptr;
}

bool has_frame_in(const pb::Stack& stack, std::string_view part_of_path) {
  return std::ranges::any_of(
      stack.frames(), [&](const Frame& frame) { return contains(frame.file(), part_of_path); });
}

std::string user_line(const pb::WorkerSample& sample) {
  const pb::Stack* const stack = main_stack(sample);
  const Frame* const frame = stack != nullptr ? user_frame(visible_frames(*stack)) : nullptr;
  return frame != nullptr
             ? cat(", at ", frame->file(), ':', frame->line(), " in ", frame->function())
             : "";
}

std::string stack_section(std::span<const RankSamples> ranks, const std::vector<int>& order,
                          const Placement& placement) {
  RankGroups groups;
  for (const int rank : order) {
    const std::optional<pb::WorkerSample>& sample = ranks[rank].latest;
    if (!sample || main_stack(*sample) == nullptr) continue;
    groups.add(rank, ':' + short_stack(*main_stack(*sample)));
    for (const pb::Stack& stack : sample->stacks()) {
      if (is_busy_child(without_parents_frames(stack))) {
        groups.add(rank, heading(stack) + short_stack(without_parents_frames(stack)));
      }
    }
  }
  if (groups.empty()) return "";
  return "\nPython stacks, innermost call first:" + groups.lines(placement, kMaxReportedStacks);
}

std::string stacks_text(std::span<const RankSamples> ranks, const std::vector<int>& wanted,
                        const Placement& placement, bool as_json) {
  Json list = Json::array();
  RankGroups groups;
  for (const int rank : wanted) {
    const pb::WorkerSample& sample =
        ranks[rank].latest ? *ranks[rank].latest : pb::WorkerSample::default_instance();
    Json threads = Json::array();
    for (const pb::Stack& stack : sample.stacks()) {
      if (as_json) threads.push_back(stack_json(stack));
      const pb::Stack own = stack.in_child() ? without_parents_frames(stack) : stack;
      groups.add(rank, heading(stack) + whole_stack(own));
    }
    if (sample.stacks().empty()) groups.add(rank, ": no stack, because " + problem_of(ranks[rank]));
    list.push_back({{"rank", rank},
                    {"host", placement.host_names[placement.slots[rank].host]},
                    {"problem", or_null(problem_of(ranks[rank]))},
                    {"threads", std::move(threads)}});
  }
  if (as_json) return format_json({{"version", 1}, {"ranks", std::move(list)}});
  return cat("Python stacks, innermost call first:", groups.lines(placement, SIZE_MAX), '\n');
}

}  // namespace hvd
