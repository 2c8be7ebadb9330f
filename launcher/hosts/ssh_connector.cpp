// Starts one process for a host: the agent itself if the host is this machine, and otherwise ssh or
// the command that stands in for it.
#include <algorithm>
#include <csignal>

#include "common/io.h"
#include "common/resolver.h"
#include "common/resource_limits.h"
#include "common/strings.h"
#include "config/text/text_file.h"
#include "config/text/values.h"
#include "launcher/hosts/connector.h"
#include "launcher/hosts/login_queue.h"
#include "launcher/output/log.h"
#include "proto/greeting.h"

namespace hvd {
namespace {

class SshConnector : public Connector {
 public:
  explicit SshConnector(Request request) : Connector(std::move(request)), host_(request_.host) {
    start_timeout(host_);
    scope_.post([this] { try_host(); });
  }

  std::string last_error(int host) override {
    const std::string said = process_ ? last_lines(process_->errors()) : "";
    return said.empty() ? Connector::last_error(host) : said;
  }

  // An ssh whose packets are dropped would stay until TCP gives up.
  void on_replaced() override {
    if (is_apart_from_agent_) process_.reset();
  }

  [[nodiscard]] bool idle() const override { return !process_ || !process_->running(); }

 private:
  void try_host() {
    const Host& host = spec_.hosts[host_];
    if (is_own_name(host)) return start(true);
    // With a user or a port of its own, an address of this machine means another place on it.
    if (spec_.connect.via == Via::command || !host.user.empty() || host.port != 0) {
      return start(false);
    }
    scope_.in_background(
        [name = host.name] { return std::ranges::any_of(resolve_host(name), is_own_address); },
        [this](bool local) { start(local); });
  }

  void start(bool local) {
    if (attempt(host_).done) return;
    try {
      start_process(local);
    } catch (const LimitReached& error) {
      try_again({error.what(), "raise it on the launcher's machine"});
    } catch (const Error& error) {
      fail(host_, {error.what(), "it is needed on this machine, to reach the host"});
    }
  }

  void start_process(bool local) {
    // ssh takes a socket for its standard streams as well as pipes, so gRPC needs no relay here.
    auto [ours, theirs] = make_socket_pair();
    ProcessSpec process{
        .environment = current_environment(), .input = theirs.get(), .output = theirs.get()};
    const char* const argument = request_.resumes ? kRelayArgument : kAgentArgument;
    if (local) {
      process.arguments = {"hvdrun", argument};
      // The file on disk may have been replaced since the job began.
      process.program = request_.resumes ? "/proc/self/exe" : own_executable();
    } else {
      process.arguments = remote_shell(spec_.connect, spec_.hosts[host_]);
      // A substitute for ssh may pass the signal on to the agent, or be replaced by it.
      const bool reaches_agent = spec_.connect.via == Via::command && !request_.resumes;
      is_apart_from_agent_ = !reaches_agent;
      if (!reaches_agent || !request_.outlives_launcher) process.signal_when_orphaned = SIGTERM;
      // Nothing follows this line until the agent has greeted, so sh cannot read too far.
      write_all(ours.get(), agent_script(spec_.connect, argument) + '\n');
    }
    log_progress(cat("reaching ", spec_.hosts[host_].name, ": ", shell_join(process.arguments)));
    process_ = std::make_unique<ChildProcess>(
        loop_, process, [this, local, program = process.arguments[0]](ExitStatus status) {
          ended({program, status, process_->errors(), !local});
        });
    attempt(host_).reader =
        std::make_unique<GreetingReader>(loop_, std::move(ours), [this, local](Greeting greeting) {
          if (is_unusable(greeting)) return fail(host_, *greeting.mismatch);
          succeed(host_, {.socket = std::move(greeting.socket), .local = local});
        });
  }

  void ended(const FailedStart& start) {
    if (attempt(host_).done) return;
    const HostError error = diagnose(spec_.connect, start);
    if (error.retryable) return try_again(error);
    // The pause lets a greeting be read that came just before the exit.
    attempt(host_).backoff.start(std::chrono::milliseconds(20),
                                 [this, error] { fail(host_, error); });
  }

  void try_again(const HostError& error) {
    request_.turn->end(error.is_drop ? LoginResult::dropped : LoginResult::other);
    retry(host_, error, [this] {
      request_.turn->request(LoginPurpose::retry, scope_.guard([this] { try_host(); }));
    });
  }

  void fail(int host, const HostError& error) override {
    process_.reset();
    Connector::fail(host, error);
  }

  int host_;
  bool is_apart_from_agent_ = false;  // Ending the process does not end the agent.
  std::unique_ptr<ChildProcess> process_;
};

// The script of Kubeflow's older MPI operator runs kubectl without -i, and an agent needs its
// standard input. The script leaves the pod's name unquoted, so the option can go along with that.
bool detect_kubexec(JobSpec& spec, const Environment& environment) {
  const std::string script = value_of(environment, "OMPI_MCA_plm_rsh_agent");
  if (!script.ends_with("/kubexec.sh")) return false;
  const bool takes_option = contains(read_text_file(script), "kubectl exec ${POD_NAME}");
  spec.connect.command = {script, takes_option ? "-i {host}" : "{host}"};
  return true;
}

void require_command(const JobSpec& spec, const Environment& /*environment*/) {
  if (!spec.connect.command.empty()) return;
  reject("there is no command to reach the hosts with; give --remote-command or connect.command");
}

}  // namespace

// The third open file of a host is the process's standard error.
extern const ConnectorType kSshConnector{
    .via = Via::ssh,
    .one_per_host = true,
    .files_per_host = 3,
    .detect = [](JobSpec&, const Environment&) { return true; },
    .create = create_connector<SshConnector>};

extern const ConnectorType kCommandConnector{.via = Via::command,
                                             .one_per_host = true,
                                             .files_per_host = 3,
                                             .detect = detect_kubexec,
                                             .validate = require_command,
                                             .create = create_connector<SshConnector>};

}  // namespace hvd
