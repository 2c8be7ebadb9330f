#include "common/process.h"

#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <mutex>
#include <new>

#include "common/error.h"
#include "common/io.h"
#include "common/resource_limits.h"
#include "common/strings.h"

namespace hvd {
namespace {

const rlimit& original_file_limit() {
  static const rlimit limit = [] {
    rlimit current{};
    ::getrlimit(RLIMIT_NOFILE, &current);
    return current;
  }();
  return limit;
}

std::mutex replacement_mutex;
std::optional<Environment> replacement;  // For the C library's variables.

// A thread's stack is otherwise as large as ulimit -s, and each thread's arena reserves 64 MiB.
void reduce_address_space() {
  pthread_attr_t attributes;
  ::pthread_attr_init(&attributes);
  ::pthread_attr_setstacksize(&attributes, size_t{2} << 20);
  ::pthread_setattr_default_np(&attributes);
  ::pthread_attr_destroy(&attributes);
  if (ulimit_text(RLIMIT_AS, 'v', 1).empty()) return;
  ::mallopt(M_ARENA_MAX, 1);
  static const std::string message = memory_limit_text();
  struct OutOfAddressSpace : std::bad_alloc {
    [[nodiscard]] const char* what() const noexcept override { return message.c_str(); }
  };
  std::set_new_handler([] { throw OutOfAddressSpace(); });
}

std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// Runs after vfork, so it may only make system calls. It returns only on failure.
void exec_child(const ProcessSpec& spec, const char* program, char** arguments, char** variables,
                const rlimit& files) {
  for (int signal = 1; signal < NSIG; ++signal) {
    std::signal(signal, (spec.ignored_signals & signal_bit(signal)) != 0 ? SIG_IGN : SIG_DFL);
  }
  separate_from_parent();
  if (spec.signal_when_orphaned != 0) ::prctl(PR_SET_PDEATHSIG, spec.signal_when_orphaned);
  int target = 0;
  for (const int source : {spec.input, spec.output, spec.errors}) {
    const int fd = source >= 0 ? source : ::open("/dev/null", O_RDWR | O_CLOEXEC);
    if (::dup2(fd, target++) < 0) return;
  }
  if (!spec.directory.empty() && ::chdir(spec.directory.c_str()) != 0) return;
  ::setrlimit(RLIMIT_NOFILE, &files);
  sigset_t none;
  sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  // Unlike execve, this also runs a script that has no #! line.
  ::execvpe(program, arguments, variables);
}

}  // namespace

void separate_from_parent() {
  const char* pbs = std::getenv("PBS_ENVIRONMENT");
  if (pbs != nullptr && std::string_view(pbs) == "PBS_BATCH") {
    ::setpgid(0, 0);
  } else {
    ::setsid();
  }
}

Environment current_environment() {
  if (const std::lock_guard lock(replacement_mutex); replacement) return *replacement;
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) entries.emplace_back(*entry);
  return parse_environment(entries);
}

void replace_current_environment(Environment environment) {
  const std::lock_guard lock(replacement_mutex);
  replacement = std::move(environment);
}

Environment parse_environment(const std::vector<std::string>& entries) {
  Environment environment;
  for (const std::string& entry : entries) {
    const size_t equals = entry.find('=');
    if (equals == std::string::npos) continue;
    environment.emplace(entry.substr(0, equals), entry.substr(equals + 1));
  }
  return environment;
}

std::string value_of(const Environment& environment, const std::string& name) {
  const auto found = environment.find(name);
  return found == environment.end() ? "" : found->second;
}

ExitStatus ExitStatus::from_wait(int wait_status) {
  if (WIFSIGNALED(wait_status)) return {.signal = WTERMSIG(wait_status)};
  return {.code = WEXITSTATUS(wait_status)};
}

std::string ExitStatus::text() const {
  return signal != 0 ? cat("was killed by ", signal_name(signal))
                     : cat("exited with status ", code);
}

std::string signal_name(int signal) {
  static const std::map<int, std::string> names{
      {SIGHUP, "SIGHUP"},   {SIGINT, "SIGINT"},   {SIGQUIT, "SIGQUIT"}, {SIGILL, "SIGILL"},
      {SIGTRAP, "SIGTRAP"}, {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},
      {SIGKILL, "SIGKILL"}, {SIGUSR1, "SIGUSR1"}, {SIGSEGV, "SIGSEGV"}, {SIGUSR2, "SIGUSR2"},
      {SIGPIPE, "SIGPIPE"}, {SIGALRM, "SIGALRM"}, {SIGTERM, "SIGTERM"}, {SIGXCPU, "SIGXCPU"},
      {SIGXFSZ, "SIGXFSZ"}, {SIGSYS, "SIGSYS"}};
  const auto found = names.find(signal);
  return found == names.end() ? cat("signal ", signal) : found->second;
}

pid_t spawn(const ProcessSpec& spec) {
  const std::string& name = spec.arguments.front();
  const auto program =
      spec.program.empty() ? find_program(name, spec.environment, spec.directory) : spec.program;
  if (!program) fail(ErrorKind::system, "cannot find the program ", in_quotes(name));
  std::vector<std::string> entries;
  entries.reserve(spec.environment.size());
  for (const auto& [key, value] : spec.environment) entries.push_back(cat(key, '=', value));
  std::vector<char*> arguments = pointers_to(spec.arguments);
  std::vector<char*> variables = pointers_to(entries);
  const rlimit& files = original_file_limit();

  // The child borrows our memory, so none of our signal handlers may run in it.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  volatile int error = 0;
  const pid_t pid = ::vfork();  // NOLINT(bugprone-unsafe-functions): posix_spawn has no prctl.
  if (pid == 0) {
    exec_child(spec, program->c_str(), arguments.data(), variables.data(), files);
    error = errno;
    ::_exit(127);
  }
  if (pid < 0) error = errno;
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (error == 0) return pid;
  if (pid < 0) fail_to_fork(error);
  wait_for_exit(pid);
  fail(ErrorKind::system, "cannot run ", in_quotes(name), ": ",
       error == ENOENT ? "the interpreter on its #! line is missing, or that line ends in CRLF"
                       : errno_text(error));
}

void fail_to_fork(int error) {
  const std::string what = "cannot start a process: ";
  if (error == EAGAIN) throw LimitReached(what + process_limit_text());
  if (error == ENOMEM) throw LimitReached(what + memory_limit_text());
  fail(ErrorKind::system, what, errno_text(error));
}

ExitStatus wait_for_exit(pid_t pid) {
  int status = 0;
  while (::waitpid(pid, &status, 0) < 0) {
    if (errno != EINTR) fail_errno("cannot wait for process ", pid);
  }
  return ExitStatus::from_wait(status);
}

Captured run_captured(ProcessSpec spec, std::chrono::seconds timeout) {
  auto [output, output_end] = make_pipe();
  auto [errors, errors_end] = make_pipe();
  spec.output = output_end.get();
  spec.errors = errors_end.get();
  spec.signal_when_orphaned = SIGKILL;
  const pid_t pid = retry_at_limit([&spec] { return spawn(spec); });
  output_end.reset();
  errors_end.reset();

  Captured result;
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  pollfd pipes[2] = {{output.get(), POLLIN, 0}, {errors.get(), POLLIN, 0}};
  std::optional<int> status;
  while (pipes[0].fd >= 0 || pipes[1].fd >= 0) {
    if (::poll(pipes, 2, 100) == 0) {
      // A daemon that the process left behind may hold the pipes for ever.
      if (status) break;
      if (int found = 0; ::waitpid(pid, &found, WNOHANG) == pid) status = found;
    }
    for (int i = 0; i < 2; ++i) {
      if (pipes[i].revents == 0) continue;
      const std::string bytes = read_some(pipes[i].fd).value_or("");
      (i == 0 ? result.output : result.errors) += bytes;
      if (bytes.empty()) pipes[i].fd = -1;
    }
    if (std::chrono::steady_clock::now() < deadline) continue;
    if (status) break;
    ::kill(-pid, SIGKILL);
    wait_for_exit(pid);
    fail(ErrorKind::system, spec.arguments.front(), " did not finish in ", timeout.count(), " s");
  }
  result.status = status ? ExitStatus::from_wait(*status) : wait_for_exit(pid);
  return result;
}

std::optional<std::string> find_program(const std::string& name, const Environment& environment,
                                        const std::string& directory) {
  std::vector<std::string> folders{"."};
  if (!contains(name, "/")) {
    const auto path = environment.find("PATH");
    folders = split(path == environment.end() ? "/usr/local/bin:/usr/bin:/bin" : path->second, ':');
  }
  for (const std::string& folder : folders) {
    std::string file = std::filesystem::path(directory.empty() ? "." : directory) / folder / name;
    struct stat info{};
    if (::stat(file.c_str(), &info) == 0 && S_ISREG(info.st_mode) &&
        ::access(file.c_str(), X_OK) == 0) {
      if (!contains(name, "/")) return file;
      // A script sees this as its $0, which should be what the user typed. But its interpreter
      // would take a leading dash for an option.
      return name.starts_with('-') ? "./" + name : name;
    }
  }
  return std::nullopt;
}

std::string own_executable() {
  return std::filesystem::read_symlink("/proc/self/exe");
}

void become_supervisor() {
  rlimit files = original_file_limit();
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
  reduce_address_space();
  signals_ignored_at_start();
  // These two signals should only fail a write, and not end the job.
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  for (int fd = 0; fd <= 2; ++fd) {
    if (::fcntl(fd, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
}

uint32_t signals_ignored_at_start() {
  static const uint32_t ignored = [] {
    uint32_t found = 0;
    for (int signal = 1; signal_bit(signal) != 0; ++signal) {
      struct sigaction action{};
      if (::sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN) {
        found |= signal_bit(signal);
      }
    }
    return found;
  }();
  return ignored;
}

bool was_ignored_at_start(int signal) {
  return (signals_ignored_at_start() & signal_bit(signal)) != 0;
}

uint64_t open_file_limit() {
  return original_file_limit().rlim_cur;
}

}  // namespace hvd
