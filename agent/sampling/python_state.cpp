#include "agent/sampling/python_state.h"

#include <algorithm>
#include <csignal>

#include <nlohmann/json.hpp>

#include "common/strings.h"
#include "common/text.h"

namespace hvd {
namespace {

using Json = nlohmann::json;
using pb::WorkerSample;

constexpr size_t kMaxErrorBytes = 2000;
constexpr int kMaxFrames = 200;

// What Gloo, NCCL, our back end and PyTorch's store say when the other end has gone.
constexpr const char* kLostPeerWords[] = {"connection closed by peer",
                                          "connection reset by peer",
                                          "broken pipe",
                                          "socket unexpectedly closed",
                                          "connection refused",
                                          "connection was likely closed",
                                          "remote process exited",
                                          "connection closed by remote peer",
                                          "has lost a peer"};
constexpr const char* kLibraryWords[] = {"gloo",     "nccl", "c10d", "distnetworkerror",
                                         "tcpstore", "hvd "};

// The store warns in the same words while it waits for rank 0 to start.
bool tells_of_lost_peer(const std::string& text) {
  return std::ranges::any_of(split(lower_case(text), '\n'), [](const std::string& line) {
    const auto is_said = [&](const char* words) { return contains(line, words); };
    return std::ranges::any_of(kLostPeerWords, is_said) &&
           std::ranges::any_of(kLibraryWords, is_said) && !is_said("retry") && !is_said("[w");
  });
}

std::string text_at(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
}

// Every number here is a count, an id or seconds, and none is negative.
double to_number(const Json& value, double limit = INT32_MAX) {
  return value.is_number() ? std::clamp(value.get<double>(), 0.0, limit) : 0;
}

double number_at(const Json& object, const char* key) {
  return object.contains(key) ? to_number(object[key], 1e15) : 0;
}

int id_at(const Json& object, const char* key) {
  return object.contains(key) ? static_cast<int>(to_number(object[key])) : 0;
}

bool is_true(const Json& object, const char* key) {
  return object.contains(key) && object[key] == true;
}

const Json& list_at(const Json& object, const char* key) {
  static const Json none = Json::array();
  return object.contains(key) && object[key].is_array() ? object[key] : none;
}

WorkerSample::Operation operation_from(const Json& object, double since_written) {
  WorkerSample::Operation operation;
  operation.set_name(text_at(object, "name"));
  operation.set_age(number_at(object, "age") + since_written);
  pb::TorchCall& call = *operation.mutable_call();
  call.set_group(text_at(object, "group"));
  call.set_description(text_at(object, "description"));
  call.set_unknown_group(is_true(object, "unknown_group"));
  call.set_sequence(static_cast<uint64_t>(number_at(object, "sequence")));
  call.set_shapes(text_at(object, "shapes"));
  call.set_in_background(is_true(object, "in_background"));
  for (const Json& rank : list_at(object, "members"))
    call.add_members(static_cast<int>(to_number(rank)));
  for (const Json& rank : list_at(object, "peers"))
    call.add_peers(static_cast<int>(to_number(rank)));
  return operation;
}

WorkerSample::Phase phase_from(const std::string& name) {
  if (name == "in_init") return WorkerSample::IN_INIT;
  if (name == "running") return WorkerSample::RUNNING;
  return name == "shut_down" ? WorkerSample::SHUT_DOWN : WorkerSample::BEFORE_INIT;
}

void add_calls(const Json& object, double now, PythonState& state) {
  WorkerSample& sample = state.sample;
  if (sample.phase() == WorkerSample::IN_INIT) {
    *sample.add_pending() = operation_from({{"name", "init_process_group"}}, sample.phase_age());
  }
  // A call may have ended since an old state was written.
  const double since_look = std::max(0.0, now - number_at(object, "looked"));
  for (const Json& call : list_at(object, "pending")) {
    if (!state.is_stale()) *sample.add_pending() = operation_from(call, since_look);
  }
  for (const Json& call : list_at(object, "recent")) {
    *sample.add_recent() = operation_from(call, state.age);
  }
  if (sample.recent().empty() && object.contains("last_wait")) {
    sample.add_recent()->set_name(text_at(object, "last_wait"));
  }
}

}  // namespace

std::optional<PythonState> parse_python_state(const std::string& json, double now) {
  const Json object = Json::parse(json, nullptr, false);
  if (!object.is_object()) return std::nullopt;
  PythonState state{.process = id_at(object, "pid"),
                    .thread = id_at(object, "thread"),
                    .monitor = id_at(object, "monitor"),
                    .answers = id_at(object, "answers"),
                    .age = std::max(0.0, now - number_at(object, "clock")),
                    .needs_restarts = is_true(object, "needs_restarts"),
                    .is_blocked = is_true(object, "blocked"),
                    .timeout = number_at(object, "timeout")};
  if (object.contains("exiting_since")) state.exit_age = now - number_at(object, "exiting_since");
  for (const Json& each : list_at(object, "profile")) {
    pb::ProfileLine& line = state.profile.emplace_back();
    line.set_where(text_at(each, "where"));
    line.set_inside(text_at(each, "inside"));
    line.set_share(number_at(each, "share"));
  }
  if (!object.contains("phase")) return state;
  WorkerSample& sample = state.sample;
  sample.set_pid(state.process);
  sample.set_phase(phase_from(text_at(object, "phase")));
  sample.set_phase_age(std::max(0.0, now - number_at(object, "since")));
  sample.set_operations(static_cast<uint64_t>(number_at(object, "operations")));
  pb::TorchState& torch = *sample.mutable_torch();
  torch.set_rank(id_at(object, "rank"));
  torch.set_size(id_at(object, "size"));
  torch.set_inits(id_at(object, "inits"));
  torch.set_fallback(text_at(object, "fallback"));
  torch.set_raised(text_at(object, "raised"));
  torch.set_uses_nccl(is_true(object, "nccl"));
  torch.set_holds_gil(state.is_stale());
  add_calls(object, now, state);
  return state;
}

std::vector<pb::Stack> parse_stacks(const std::string& json) {
  const Json threads = Json::parse(json, nullptr, false);
  if (!threads.is_array()) return {};
  std::vector<pb::Stack> stacks;
  for (const Json& thread : threads) {
    if (list_at(thread, "frames").empty()) continue;
    pb::Stack& stack = stacks.emplace_back();
    stack.set_thread(id_at(thread, "os_thread_id"));
    stack.set_thread_name(text_at(thread, "thread_name"));
    for (const Json& each : list_at(thread, "frames")) {
      if (stack.frames_size() == kMaxFrames) break;
      pb::Stack::Frame& frame = *stack.add_frames();
      frame.set_file(text_at(each, "filename"));
      frame.set_line(id_at(each, "line"));
      // py-spy alone puts a method's class first, and equal stacks would then differ.
      const std::string name = text_at(each, "name");
      frame.set_function(name.substr(name.rfind('.') + 1));
      for (const Json& lines : list_at(each, "loops")) {
        if (!lines.is_array() || lines.size() != 2) continue;
        pb::Stack::Loop& loop = *frame.add_loops();
        loop.set_first_line(static_cast<int>(to_number(lines[0])));
        loop.set_last_line(static_cast<int>(to_number(lines[1])));
      }
    }
  }
  return stacks;
}

// A frame's line is `  File "train.py", line 7 in step`, and any other that ends in a colon begins
// a thread.
std::vector<pb::Stack> parse_dump(const std::string& text) {
  constexpr std::string_view kFile = "  File \"";
  constexpr std::string_view kLine = "\", line ";
  constexpr std::string_view kFunction = " in ";
  std::vector<pb::Stack> stacks;
  for (const std::string& line : split(text, '\n')) {
    const size_t number = line.rfind(kLine);
    const size_t function = line.find(kFunction, number);
    if (!line.starts_with(kFile) || function == std::string::npos || number < kFile.size()) {
      if (line.ends_with(':')) stacks.emplace_back();
      continue;
    }
    if (stacks.empty()) continue;
    pb::Stack::Frame& frame = *stacks.back().add_frames();
    frame.set_file(line.substr(kFile.size(), number - kFile.size()));
    const std::string digits = line.substr(number + kLine.size(), function - number - kLine.size());
    frame.set_line(static_cast<int>(parse_integer(digits).value_or(0)));
    frame.set_function(line.substr(function + kFunction.size()));
  }
  std::erase_if(stacks, [](const pb::Stack& stack) { return stack.frames().empty(); });
  return stacks;
}

void describe_error(const std::string& error_file, const std::string& last_errors,
                    pb::Exited& exited) {
  const Json object = Json::parse(error_file, nullptr, false);
  const Json message = object.contains("message") ? object["message"] : Json();
  const std::string error =
      message.is_string() ? message.get<std::string>() : text_at(message, "message");
  exited.set_error(error.substr(0, kMaxErrorBytes));
  if (message.contains("extraInfo")) {
    exited.set_traceback(text_at(message["extraInfo"], "py_callstack"));
    exited.set_error_file(error_file);
  }
  // A rank that NCCL aborts, or whose script catches the error and exits, records no exception.
  const bool has_crashed = exited.signal() != 0 && exited.signal() != SIGABRT;
  const std::string said = error.empty() ? last_errors : join(split_words(error), " ");
  exited.set_lost_peer(!has_crashed && tells_of_lost_peer(said));
}

}  // namespace hvd
