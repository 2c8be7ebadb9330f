// Starting processes, and how they ended.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace hvd {

using Environment = std::map<std::string, std::string>;

Environment current_environment();
// From NAME=value entries.
Environment parse_environment(const std::vector<std::string>& entries);
// Empty if `name` is not set.
std::string value_of(const Environment& environment, const std::string& name);

struct ExitStatus {
  int code = 0;
  int signal = 0;  // Not zero if a signal ended the process.

  static ExitStatus from_wait(int wait_status);
  // As a shell reports it.
  [[nodiscard]] int number() const { return signal != 0 ? 128 + signal : code; }
  // "exited with status 3", "was killed by SIGSEGV".
  [[nodiscard]] std::string text() const;
};

std::string signal_name(int signal);
// Zero for a real-time signal.
constexpr uint32_t signal_bit(int signal) {
  return signal < 32 ? uint32_t{1} << signal : 0;
}

// A process to start. It gets a session of its own, which keeps the terminal's signals from it,
// default handling of signals, and the limit on open files that this process started with.
struct ProcessSpec {
  std::vector<std::string> arguments;
  Environment environment;
  std::string program;    // Empty: arguments[0], found through the environment's PATH.
  std::string directory;  // Empty: ours.
  int input = -1;         // Each of these three is /dev/null if negative.
  int output = -1;
  int errors = -1;
  int signal_when_orphaned = 0;  // Sent when the calling thread ends.
  uint32_t ignored_signals = 0;  // The exceptions to default handling, as signal_bit() marks them.
};

// Throws if the program cannot be started: LimitReached, if a later try may succeed.
pid_t spawn(const ProcessSpec& spec);
ExitStatus wait_for_exit(pid_t pid);

struct Captured {
  ExitStatus status;
  std::string output;
  std::string errors;
};

// Runs a process to its end. One that outlasts `limit` is killed, and that throws.
Captured run_captured(ProcessSpec spec, std::chrono::seconds limit);

// The executable file that a shell in `directory` would run for `name`.
std::optional<std::string> find_program(const std::string& name, const Environment& environment,
                                        const std::string& directory = "");
std::string own_executable();

// For a process that supervises many: allows all the open files it may have, ignores SIGPIPE and
// SIGXFSZ, spares its address space, and fills any of the descriptors 0 to 2 that are closed.
void become_supervisor();
// The signals that were ignored before become_supervisor(), as signal_bit() marks them.
uint32_t signals_ignored_at_start();
bool was_ignored_at_start(int signal);
// Throws for a fork that has failed with `error`.
[[noreturn]] void fail_to_fork(int error);
// The limit on open files that spawned processes get.
uint64_t open_file_limit();

}  // namespace hvd
