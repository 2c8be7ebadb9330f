#include "daemon/daemon.h"

#include <malloc.h>

#include <algorithm>
#include <csignal>
#include <map>

#include "agent/agent.h"
#include "agent/gpus.h"
#include "common/address.h"
#include "common/io.h"
#include "common/strings.h"
#include "common/text.h"
#include "config/text/values.h"
#include "daemon/credentials.h"
#include "daemon/health.h"
#include "daemon/host.h"
#include "proto/greeting.h"

namespace hvd {
namespace {

using std::chrono::seconds;

// For the slots of a job whose launcher has left, before another is told that they are taken.
constexpr seconds kTimeToClearUp{5};
// So that strangers cannot fill the log.
constexpr int kMaxRefusalsLogged = 20;
constexpr seconds kRefusalPeriod{60};

Credentials credentials_of(const AgentSpec& spec) {
  if (spec.credentials.empty()) {
    reject("an agent needs its host's credentials: make them with hvdrun credentials DIR --hosts ",
           host_name(), ", and give --credentials DIR/hosts/", host_name(), ".pem");
  }
  Credentials credentials = read_credentials(spec.credentials, Role::host);
  check_dates(credentials);
  return credentials;
}

// Through /proc, so that an upgrade of the file on disk cannot mix two versions. It dies with us,
// and its subreapers then end its workers' trees.
ProcessSpec own_process(const char* argument, int input, int output) {
  return {.arguments = {"hvdrun", argument},
          .environment = current_environment(),
          .program = "/proc/self/exe",
          .input = input,
          .output = output,
          .errors = STDERR_FILENO,
          .signal_when_orphaned = SIGKILL};
}

class Daemon {
 public:
  Daemon(std::function<AgentSpec()> read_spec, std::function<void(const std::string&)> log)
      : read_spec_(std::move(read_spec)), log_(std::move(log)), spec_(read_spec_()) {}

  void run() {
    const Credentials credentials = credentials_of(spec_);
    if (!spec_.listen) reject("give --listen ADDR, such as :", kAgentPort, " for every address");
    if (::geteuid() == 0 && !spec_.allow_root) {
      reject("every job would run as root; start the agent as another user, or give --allow-root");
    }
    pool_ = open_ledger(spec_);
    Fd socket = listen_at(*spec_.listen);
    const std::string address = address_of(socket);
    for (const int signal : {SIGTERM, SIGINT}) {
      if (!was_ignored_at_start(signal)) loop_.on_signal(signal, [this] { wind_down(); });
    }
    loop_.on_signal(SIGHUP, [this] { reload(); });
    listener_.emplace(std::move(socket), tls_context_of(credentials),
                      [this](const auto& call) { loop_.post([this, call] { answer(*call); }); });
    log_(cat("listening at ", address, " with ", pool_.capacity(), ", ", identity(credentials)));
    loop_.run_until([this] { return stage_ != Stage::serving && jobs_.empty(); });
    log_("drained");
  }

 private:
  enum class Stage { serving, draining, stopping };

  // A launcher, until it has made its claim.
  struct Caller {
    Caller(EventLoop& loop, Fd socket) : line(loop, std::move(socket)), patience(loop) {}

    AdmissionChannel line;
    Timer patience;
    std::string user;
    std::string address;
    bool answered = false;
  };

  struct Job {
    pid_t pid = 0;
    Watched connection;  // None once it has been hung up.
  };

  static std::string identity(const Credentials& credentials) {
    return cat("as ", join(names_of(credentials.certificate)), " until ",
               expiry_of(credentials.certificate));
  }

  void answer(TlsConnection& call) {
    try {
      if (!call.socket) return log_refusal(call.address, call.failure);
      if (call.protocol == kHealthProtocol) return start_health_service(call.socket);
      if (call.protocol == kJobProtocol) greet(call);
    } catch (const std::exception& error) {
      log_(cat("cannot answer ", call.address, ": ", error.what()));
    }
  }

  void log_refusal(const std::string& address, const TlsFailure& failure) {
    // A check that the port is open hangs up without a word.
    if (failure.reason == 0) return tidy_soon();
    if (++refusals_ <= kMaxRefusalsLogged) log_(cat("no TLS with ", address, ": ", failure.text));
    if (refusals_ > 1) return;
    refusal_timer_.start(kRefusalPeriod, [this] {
      const int unsaid = std::exchange(refusals_, 0) - kMaxRefusalsLogged;
      if (unsaid > 0) log_(cat("no TLS with ", counted(unsaid, "more caller")));
      tidy_soon();
    });
  }

  void start_health_service(const Fd& socket) {
    const pid_t pid = spawn(own_process(kHealthArgument, socket.get(), serving_.second.get()));
    loop_.on_child_exit(pid, [this](ExitStatus) { tidy_soon(); });
  }

  void greet(TlsConnection& call) {
    write_all(call.socket.get(), cat(kGreeting, ' ', kProtocolVersion, ' ', HVDRUN_VERSION, '\n'));
    const uint64_t id = ++last_caller_;
    Caller& caller = callers_.try_emplace(id, loop_, std::move(call.socket)).first->second;
    caller.user = names_of(call.certificate)[0];
    caller.address = call.address;
    caller.patience.start(kTimeToClearUp, [this, id] { make_offer(id); });
    make_offers();
  }

  // A job that follows another at once must find its slots free.
  void make_offers() {
    if (std::ranges::any_of(jobs_, [](const auto& job) { return !job.second.connection; })) return;
    for (const auto& [id, caller] : callers_) make_offer(id);
  }

  void make_offer(uint64_t id) {
    Caller& caller = callers_.at(id);
    if (std::exchange(caller.answered, true)) return;
    if (const auto refusal = reason_to_refuse(caller)) return refuse(id, *refusal);
    caller.line.send(AdmissionReply{.free_gpus = pool_.usable_gpus()});
    caller.line.await_request([this, id](const std::optional<ReservationRequest>& claim) {
      claim ? consider(id, *claim) : forget(id);
    });
  }

  [[nodiscard]] std::optional<AdmissionReply> reason_to_refuse(const Caller& caller) const {
    if (spec_.users && std::ranges::count(*spec_.users, caller.user) == 0) {
      return AdmissionReply{false, 0, cat("its agent takes no jobs from ", caller.user),
                            "ask to be added to its 'users'"};
    }
    if (stage_ == Stage::serving) return std::nullopt;
    return AdmissionReply{false, 0, "its agent is draining, and takes no new job",
                          "use another host"};
  }

  // The launcher hangs up first, so that it is sure to have read why.
  void refuse(uint64_t id, const AdmissionReply& answer) {
    Caller& caller = callers_.at(id);
    log_(cat("refused ", caller.user, " at ", caller.address, ": ", answer.problem));
    caller.line.send(answer);
    caller.line.await_request([this, id](const std::optional<ReservationRequest>&) { forget(id); });
  }

  void forget(uint64_t id) {
    callers_.erase(id);
    tidy_soon();
  }

  void consider(uint64_t id, const ReservationRequest& claim) {
    Caller& caller = callers_.at(id);
    if (const auto refusal = reason_to_refuse(caller)) return refuse(id, *refusal);
    ResourcePool::Availability quote = pool_.quote(claim);
    const AdmissionReply answer{quote.shortage.empty() || claim.check_only, 0, quote.shortage,
                                quote.fix};
    if (!answer.admitted) return refuse(id, answer);
    caller.line.send(answer);
    try {
      const uint64_t job = start_job(caller.line.release(), quote.share.gpus);
      const std::string name = claim.job_name.empty() ? "" : ' ' + in_quotes(claim.job_name);
      quote.share.holder = cat("job ", job, name, " of ", caller.user);
      log_(cat(quote.share.holder, " at ", caller.address,
               claim.check_only ? " checks this host" : " has " + describe(quote.share)));
      if (!claim.check_only) pool_.take(job, quote.share);
    } catch (const std::exception& error) {
      log_(cat("cannot start a job of ", caller.user, ": ", error.what()));
    }
    forget(id);
  }

  uint64_t start_job(Fd socket, const std::vector<std::string>& gpus) {
    Watched connection(loop_, std::move(socket));
    ProcessSpec process = own_process(kAgentArgument, connection.get(), connection.get());
    process.environment[kVisibleGpus] = join(gpus, ",");
    const pid_t pid = spawn(process);
    const uint64_t id = ++last_job_;
    connection.when_hung_up([this, id] { jobs_.at(id).connection.close(); });
    jobs_[id] = {pid, std::move(connection)};
    loop_.on_child_exit(pid, [this, id](ExitStatus status) { end_job(id, status); });
    return id;
  }

  void end_job(uint64_t id, ExitStatus status) {
    log_(cat("job ", id, " is over", status.number() == 0 ? "" : ": its process " + status.text()));
    jobs_.erase(id);
    pool_.release(id);
    make_offers();
    tidy_soon();
  }

  // The allocator would otherwise keep what the busiest moment needed.
  void tidy_soon() {
    tidy_timer_.start(seconds(1), [] { ::malloc_trim(0); });
  }

  // Each call goes one step further.
  void wind_down() {
    drain_timer_.cancel();
    const std::string jobs = counted(std::ssize(jobs_), "job");
    if (stage_ == Stage::serving) {
      stage_ = Stage::draining;
      serving_.first.reset();
      log_(cat("draining: waiting for ", jobs, jobs_.empty() ? "" : "; another signal stops them"));
      announce_drain();
      if (spec_.drain_timeout) {
        drain_timer_.start(std::chrono::duration<double>(*spec_.drain_timeout),
                           [this] { wind_down(); });
      }
      return;
    }
    // A job's agent passes SIGTERM to its launcher, which gives all hosts the grace period.
    const bool again = std::exchange(stage_, Stage::stopping) == Stage::stopping;
    log_(cat(again ? "killing " : "stopping ", jobs));
    for (const auto& [id, job] : jobs_) ::kill(job.pid, again ? SIGKILL : SIGTERM);
  }

  // Again and again, because a job's agent that has only just started would miss it.
  void announce_drain() {
    for (const auto& [id, job] : jobs_) ::kill(job.pid, kDrainSignal);
    announce_timer_.start(seconds(1), [this] { announce_drain(); });
  }

  void reload() {
    try {
      const AgentSpec spec = read_spec_();
      const Credentials credentials = credentials_of(spec);
      listener_->replace_context(tls_context_of(credentials));
      spec_.users = spec.users;
      spec_.drain_timeout = spec.drain_timeout;
      log_("reloaded, " + identity(credentials));
    } catch (const std::exception& error) {
      log_(cat("not reloaded: ", error.what()));
    }
  }

  std::function<AgentSpec()> read_spec_;
  std::function<void(const std::string&)> log_;
  AgentSpec spec_;
  EventLoop loop_;
  ResourcePool pool_{0, {}};
  std::optional<TlsListener> listener_;
  // The health service's processes watch the second end for the first to close.
  std::pair<Fd, Fd> serving_ = make_socket_pair();
  std::map<uint64_t, Caller> callers_;
  std::map<uint64_t, Job> jobs_;
  uint64_t last_caller_ = 0;
  uint64_t last_job_ = 0;
  Stage stage_ = Stage::serving;
  int refusals_ = 0;
  Timer refusal_timer_{loop_};
  Timer drain_timer_{loop_};
  Timer announce_timer_{loop_};
  Timer tidy_timer_{loop_};
};

}  // namespace

void run_daemon(std::function<AgentSpec()> read_spec, std::function<void(const std::string&)> log) {
  // The relay's thread may post to it until the process exits.
  (new Daemon(std::move(read_spec), std::move(log)))->run();
}

}  // namespace hvd
