#include "agent/sampling/stack_reader.h"

#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <functional>
#include <thread>

#include "agent/process_tree.h"
#include "common/io.h"
#include "common/process.h"
#include "common/strings.h"
#include "common/text.h"
#include "proto/python_state.h"

namespace hvd {
namespace {

using Clock = std::chrono::steady_clock;
using python_state::Request;
using std::chrono::milliseconds;
using Stacks = std::vector<pb::Stack>;

constexpr milliseconds kAnswerTimeout{1000};
constexpr milliseconds kPollPeriod{5};
// A stall report must be quick, and someone who asks for all stacks will wait for them.
constexpr milliseconds kReportTimeout{2500};
constexpr milliseconds kFullTimeout{10'000};
// More would take the cores from each other.
constexpr int kMaxPySpies = 4;

template <typename Condition>
bool poll_until(Clock::time_point deadline, const Condition& holds) {
  while (!holds()) {
    if (Clock::now() >= deadline) return false;
    std::this_thread::sleep_for(kPollPeriod);
  }
  return true;
}

int signal_of(Request request) {
  return SIGRTMIN + static_cast<int>(request);
}

bool send(pid_t process, pid_t thread, Request request) {
  return ::syscall(SYS_tgkill, process, thread, signal_of(request)) == 0;
}

std::string link_target(const std::string& path) {
  std::error_code gone;
  return std::filesystem::read_symlink(path, gone);
}

// The signals would end any other process, and one that has closed the file would write elsewhere.
bool takes_requests(pid_t process) {
  const std::string folder = cat("/proc/", process, "/fd/");
  return std::ranges::any_of(numbered_entries(folder), [&](int fd) {
    return contains(link_target(cat(folder, fd)), python_state::kStackLabel);
  });
}

bool is_python(pid_t process) {
  const std::filesystem::path program = link_target(cat("/proc/", process, "/exe"));
  return contains(program.filename().native(), "python") || takes_requests(process);
}

// An id in the state may be stale, or of another namespace, so only the worker's own processes are
// signalled.
bool signal_monitor(const PythonWorker& worker, const PythonState& state, Request request) {
  if (state.monitor == 0 || state.is_stale()) return false;
  if (std::ranges::count(descendants_of(worker.subreaper), state.process) == 0) return false;
  if (TaskStatus(state.process, state.monitor).is_stopped()) return false;
  return send(state.process, state.monitor, request);
}

// Returns whether the monitor has answered.
bool ask_monitor(const PythonWorker& worker, const PythonState& state, Request request) {
  return signal_monitor(worker, state, request) && poll_until(Clock::now() + kAnswerTimeout, [&] {
           const auto later = read_python_state(worker);
           return later && later->answers != state.answers;
         });
}

class StackReader {
 public:
  StackReader(const PythonWorker& worker, bool all_threads)
      : worker_(worker),
        all_threads_(all_threads),
        deadline_(Clock::now() + (all_threads ? kFullTimeout : kReportTimeout)) {}

  // `main_thread` is the one to read if not all are.
  Stacks read(pid_t process, pid_t main_thread) {
    std::optional<PythonState> state = read_python_state(worker_);
    if (state && state->process != process) state.reset();
    Stacks stacks;
    if (state && ask_monitor(worker_, *state, Request::send_stacks)) {
      stacks = parse_stacks(text_if_readable(worker_.stack_path));
    }
    if (stacks.empty()) stacks = ask_py_spy(process);
    if (stacks.empty() && takes_requests(process))
      stacks = ask_faulthandler(process, main_thread, state);
    std::erase_if(stacks, [&](const pb::Stack& stack) {
      return state && state->monitor != 0 && stack.thread() == state->monitor;
    });
    if (stacks.empty()) return {};
    auto main = std::ranges::find(stacks, main_thread, &pb::Stack::thread);
    if (main == stacks.end())
      main = std::ranges::find(stacks, "MainThread", &pb::Stack::thread_name);
    if (main == stacks.end()) main = stacks.end() - 1;
    main->set_is_main(true);
    std::rotate(stacks.begin(), main, main + 1);
    if (!all_threads_) stacks.resize(1);
    for (pb::Stack& stack : stacks) stack.set_pid(process);
    return stacks;
  }

  // Why py-spy has given no stacks.
  [[nodiscard]] const std::string& problem() const { return problem_; }

 private:
  Stacks ask_py_spy(pid_t process) {
    static std::atomic<int> running;
    const auto take_turn = [] {
      if (++running <= kMaxPySpies) return true;
      --running;
      return false;
    };
    // Time is kept for faulthandler.
    const Clock::time_point deadline = deadline_ - kAnswerTimeout / 2;
    if (worker_.py_spy.empty() || Clock::now() >= deadline || !poll_until(deadline, take_turn)) {
      problem_ = worker_.py_spy.empty() ? "py-spy is not installed" : "py-spy had no time";
      return {};
    }
    Stacks stacks;
    try {
      stacks = run_py_spy(process, deadline);
    } catch (const std::exception& error) {
      problem_ = error.what();
    }
    --running;
    return stacks;
  }

  // The event loop reaps the process, so its end shows only in the pipe. If it is late, it dies
  // with this thread.
  Stacks run_py_spy(pid_t process, Clock::time_point deadline) {
    const Fd output = private_memory_file("hvdrun-py-spy");
    auto [errors, errors_end] = make_pipe();
    spawn({.arguments = {worker_.py_spy, "dump", "--nonblocking", "--json", "--pid", cat(process)},
           .output = output.get(),
           .errors = errors_end.get(),
           .signal_when_orphaned = SIGKILL});
    errors_end.reset();
    set_non_blocking(errors.get());
    std::string said;
    poll_until(deadline, [&] {
      const auto bytes = read_some(errors.get());
      said += bytes.value_or("");
      return bytes == "";
    });
    problem_ = "py-spy has failed: " + split(said, '\n').front();
    return parse_stacks(text_if_readable(path_for_others(output.get())));
  }

  Stacks ask_faulthandler(pid_t process, pid_t main_thread,
                          const std::optional<PythonState>& state) {
    if (state && state->is_stale()) return dump(process, state->monitor, Request::dump_all_threads);
    std::vector<int> threads{main_thread};
    if (all_threads_) threads = numbered_entries(cat("/proc/", process, "/task"));
    Stacks stacks;
    for (const pid_t thread : threads) {
      if (Clock::now() >= deadline_) break;
      for (pb::Stack& stack : dump(process, thread, Request::dump_thread, thread == main_thread)) {
        stack.set_thread(thread);
        stacks.push_back(std::move(stack));
      }
    }
    return stacks;
  }

  // A dump is whole once it has stopped growing. A thread that is not Python's writes none.
  [[nodiscard]] Stacks dump(pid_t process, pid_t thread, Request request,
                            bool is_expected = true) const {
    if (!TaskStatus(process, thread).handles(signal_of(request))) return {};
    if (::truncate(worker_.stack_path.c_str(), 0) != 0 || !send(process, thread, request))
      return {};
    std::string text;
    poll_until(Clock::now() + (is_expected ? kAnswerTimeout : kAnswerTimeout / 20), [&] {
      std::this_thread::sleep_for(kPollPeriod);
      const std::string before = std::exchange(text, text_if_readable(worker_.stack_path));
      return text == before && text.ends_with('\n');
    });
    return parse_dump(text);
  }

  const PythonWorker& worker_;
  bool all_threads_;
  Clock::time_point deadline_;
  std::string problem_;
};

bool waits_for_children(const pb::Stack& stack) {
  return std::ranges::any_of(stack.frames(), [](const pb::Stack::Frame& frame) {
    return std::ranges::any_of(
        std::array{"/dataloader.py", "/multiprocessing/", "/subprocess.py", "/concurrent/futures/"},
        [&](const char* part) { return contains(frame.file(), part); });
  });
}

}  // namespace

std::optional<PythonState> read_python_state(const PythonWorker& worker) {
  const std::string text = text_if_readable(worker.state_path);
  if (text.empty()) return std::nullopt;
  return parse_python_state(text,
                            std::chrono::duration<double>(Clock::now().time_since_epoch()).count());
}

bool start_tracing(const PythonWorker& worker) {
  const std::optional<PythonState> state = read_python_state(worker);
  return state && signal_monitor(worker, *state, Request::trace);
}

void start_measuring(const PythonWorker& worker) {
  if (const auto state = read_python_state(worker)) ask_monitor(worker, *state, Request::measure);
}

pb::WorkerSample read_stacks(const PythonWorker& worker, pb::SampleRequest::Stacks which) {
  pb::WorkerSample sample;
  std::vector<pid_t> processes = descendants_of(worker.subreaper);
  std::erase_if(processes, std::not_fn(is_python));
  if (processes.empty()) {
    sample.set_stack_problem("it runs no Python");
    return sample;
  }
  const auto state = read_python_state(worker);
  pid_t process = worker.process == 0 && state ? state->process : worker.process;
  pid_t thread = worker.process == 0 && state ? state->thread : worker.thread;
  if (std::ranges::count(processes, process) == 0) process = processes.front();
  if (!TaskStatus(process, thread).exists()) thread = process;
  std::erase(processes, process);

  StackReader reader(worker, which == pb::SampleRequest::ALL);
  const Stacks own = reader.read(process, thread);
  sample.mutable_stacks()->Assign(own.begin(), own.end());
  if (own.empty()) sample.set_stack_problem(reader.problem());
  if (const auto answer = read_python_state(worker)) {
    sample.mutable_profile()->Assign(answer->profile.begin(), answer->profile.end());
  }
  if (which != pb::SampleRequest::ALL && (own.empty() || !waits_for_children(own[0])))
    return sample;
  for (const pid_t child : processes) {
    for (pb::Stack& stack : reader.read(child, child)) {
      stack.set_in_child(true);
      *sample.add_stacks() = std::move(stack);
    }
  }
  return sample;
}

}  // namespace hvd
