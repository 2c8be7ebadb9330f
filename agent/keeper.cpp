#include "agent/keeper.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <optional>

#include "common/error.h"
#include "common/io.h"
#include "common/strings.h"

namespace hvd {
namespace {

// How long what a finished worker left behind may take to end by itself: a `tee` that still has
// output to write, or Python's resource tracker.
constexpr std::chrono::milliseconds kLinger{1000};

std::vector<int> numbered_entries(const char* directory) {
  std::vector<int> numbers;
  for (const auto& entry : std::filesystem::directory_iterator(directory)) {
    if (const auto number = parse_integer(entry.path().filename().native())) {
      numbers.push_back(static_cast<int>(*number));
    }
  }
  return numbers;
}

bool is_our_child(pid_t pid) {
  const Fd file(::open(cat("/proc/", pid, "/stat").c_str(), O_RDONLY));
  const std::string stat = read_up_to(file.get(), 512);
  // The parent follows the state, which follows the name, which may hold anything.
  const auto fields = split_words(std::string_view(stat).substr(stat.rfind(')') + 1));
  return fields.size() > 1 && parse_integer(fields[1]) == ::getpid();
}

// Whoever kills every hvdrun by its name or command line must miss the keepers, which clean up.
void take_own_name() {
  constexpr std::string_view kName = "hvd-keeper";
  ::prctl(PR_SET_NAME, std::string(kName).c_str());
  const Fd command_line(::open("/proc/self/cmdline", O_RDONLY));
  const size_t size = read_up_to(command_line.get(), 8192).size();
  if (size <= kName.size()) return;
  std::memset(program_invocation_name, 0, size);  // It points at the arguments themselves.
  kName.copy(program_invocation_name, kName.size());
}

class Tree {
 public:
  Tree(int channel, pid_t worker) : channel_(channel), worker_(worker) {
    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    child_ended_.reset(::signalfd(-1, &child, SFD_NONBLOCK));
  }

  // Returns when no process is left.
  void keep() {
    while (reap()) {
      pollfd events[2] = {{channel_, POLLIN, 0}, {child_ended_.get(), POLLIN, 0}};
      ::poll(events, 2, -1);
      if (events[0].revents == 0) continue;
      int signal = 0;
      if (::recv(channel_, &signal, sizeof signal, 0) != sizeof signal) {
        if (reported_) linger();
        return kill_all();
      }
      if (signal == SIGKILL) return kill_all();
      terminating_ = terminating_ || signal == SIGTERM;
      if (!reported_) ::kill(-worker_, signal);
    }
  }

 private:
  // Whether any process is left.
  bool reap() {
    read_some(child_ended_.get());
    int status = 0;
    pid_t pid = 0;
    while ((pid = ::waitpid(-1, &status, WNOHANG)) > 0) {
      if (pid == worker_) status_ = ExitStatus::from_wait(status);
    }
    // A wrapping shell dies of SIGTERM at once, while its child may be saving a checkpoint.
    if (status_ && !reported_ && (pid < 0 || !terminating_ || ::kill(-worker_, 0) != 0)) {
      ::send(channel_, &*status_, sizeof *status_, MSG_NOSIGNAL);
      reported_ = true;
    }
    return pid == 0;
  }

  void await_child(std::chrono::milliseconds most) {
    pollfd event{child_ended_.get(), POLLIN, 0};
    ::poll(&event, 1, static_cast<int>(most.count()));
  }

  void linger() {
    const auto deadline = std::chrono::steady_clock::now() + kLinger;
    while (reap() && std::chrono::steady_clock::now() < deadline) await_child(kLinger / 10);
  }

  // Only our own children are killed, whose ids cannot be reused before we reap them. Their
  // children then become ours.
  void kill_all() {
    if (!status_) ::kill(-worker_, SIGKILL);
    while (reap()) {
      for (const pid_t pid : numbered_entries("/proc")) {
        if (is_our_child(pid)) ::kill(pid, SIGKILL);
      }
      await_child(std::chrono::seconds(1));
    }
  }

  int channel_;
  pid_t worker_;
  Fd child_ended_;
  std::optional<ExitStatus> status_;
  bool reported_ = false;
  bool terminating_ = false;
};

// The keeper is a fork of the threaded agent with no exec, which makes it cheap. It may use the
// allocator, which the C library keeps consistent across fork, but none of the agent's objects.
[[noreturn]] void run_keeper(ProcessSpec worker, int channel) noexcept {
  ::setsid();
  take_own_name();
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  // The launcher takes the agent's streams closing to mean that it is gone.
  for (const int fd : {0, 1, 2}) ::dup2(channel, fd);
  for (const int fd : numbered_entries("/proc/self/fd")) {
    if (fd > 2 && fd != channel && fd != worker.output && fd != worker.errors) ::close(fd);
  }
  worker.signal_when_orphaned = SIGKILL;
  try {
    const pid_t pid = spawn(worker);
    ::close(worker.output);
    ::close(worker.errors);
    Tree(channel, pid).keep();
  } catch (const Error& error) {
    write_all(worker.errors, cat("hvdrun: ", error.what(), '\n'));
    const ExitStatus cannot_run{.code = 126};
    ::send(channel, &cannot_run, sizeof cannot_run, MSG_NOSIGNAL);
  }
  ::_exit(0);
}

}  // namespace

Keeper start_keeper(const ProcessSpec& worker) {
  auto [ours, theirs] = make_socket_pair(SOCK_SEQPACKET);
  // The keeper keeps them all blocked: schedulers signal every process of a job.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  const pid_t pid = ::fork();
  if (pid == 0) run_keeper(worker, theirs.get());
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (pid < 0) fail_errno("cannot start a process");
  return {pid, std::move(ours)};
}

}  // namespace hvd
