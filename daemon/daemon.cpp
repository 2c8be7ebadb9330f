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
#include "daemon/agent_metrics.h"
#include "daemon/credentials.h"
#include "daemon/health.h"
#include "daemon/host.h"
#include "daemon/slot_queue.h"
#include "http/metrics.h"
#include "proto/greeting.h"
#include "rpc/heartbeat.h"

namespace hvd {
namespace {

using std::chrono::seconds;
using Reply = AdmissionReply::Kind;
using Request = ReservationRequest::Kind;

// A new client waits this long for a job whose launcher has left to free its slots.
constexpr seconds kCleanupTimeout{5};
// The log is rate-limited, so that unauthenticated clients cannot fill it.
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

// The program is /proc/self/exe, so that an upgrade of the file on disk cannot mix two versions.
// The process dies with us, and its subreapers then end its workers' trees.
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
    pool_ = make_resource_pool(spec_);
    Fd socket = listen_at(*spec_.listen);
    const std::string address = address_of(socket);
    metrics_.certificate_expiry = expiry_time_of(credentials.certificate);
    if (!spec_.metrics.empty()) prefix_errors("--metrics", [this] { serve_metrics(); });
    for (const int signal : {SIGTERM, SIGINT}) {
      if (!was_ignored_at_start(signal)) loop_.on_signal(signal, [this] { advance_shutdown(); });
    }
    loop_.on_signal(SIGHUP, [this] { reload(); });
    listener_.emplace(std::move(socket), tls_context_of(credentials),
                      [this](const auto& peer) { loop_.post([this, peer] { accept(*peer); }); });
    log_(cat("listening at ", address, " with ", pool_.capacity(), ", ", identity(credentials)));
    loop_.run_until([this] { return stage_ != Stage::serving && jobs_.empty(); });
    log_("drained");
  }

 private:
  enum class Stage { serving, draining, stopping };

  // A launcher, until its job has an agent of its own.
  struct Client {
    Client(EventLoop& loop, Fd socket)
        : channel(loop, std::move(socket)), cleanup_timer(loop), heartbeat(loop) {}

    AdmissionChannel channel;
    Timer cleanup_timer;
    Heartbeat heartbeat;
    std::optional<AdmissionReply> standing;  // What it was last told, if it waits in the queue.
    std::string user;
    std::string address;
    bool replied = false;
    bool is_refused = false;
  };

  struct Job {
    pid_t pid = 0;
    Watched connection;  // This is closed once the launcher has disconnected.
    std::chrono::steady_clock::time_point disconnected;
  };

  static std::string identity(const Credentials& credentials) {
    return cat("as ", join(names_of(credentials.certificate)), " until ",
               expiry_of(credentials.certificate));
  }

  void serve_metrics() {
    Fd socket = listen_at(parse_listen_address(spec_.metrics));
    log_("serving metrics at " + address_of(socket));
    metrics_server_.emplace(loop_, std::move(socket), [this] {
      return metrics_.text(pool_, queue_.size(), stage_ != Stage::serving);
    });
  }

  void accept(TlsConnection& connection) {
    try {
      if (!connection.socket) return log_refusal(connection.address, connection.failure);
      if (connection.protocol == kHealthProtocol) return start_health_service(connection.socket);
      if (connection.protocol == kJobProtocol) begin_admission(connection);
    } catch (const std::exception& error) {
      log_(cat("cannot answer ", connection.address, ": ", error.what()));
    }
  }

  void log_refusal(const std::string& address, const TlsFailure& failure) {
    // A check that the port is open disconnects without sending anything, and is not logged.
    if (failure.reason == 0) return schedule_trim();
    ++metrics_.tls_failures;
    if (++refusals_ <= kMaxRefusalsLogged) log_(cat("no TLS with ", address, ": ", failure.text));
    if (refusals_ > 1) return;
    refusal_timer_.start(kRefusalPeriod, [this] {
      const int suppressed = std::exchange(refusals_, 0) - kMaxRefusalsLogged;
      if (suppressed > 0) log_(cat("no TLS with ", counted(suppressed, "more caller")));
      schedule_trim();
    });
  }

  void start_health_service(const Fd& socket) {
    const pid_t pid = spawn(own_process(kHealthArgument, socket.get(), serving_.second.get()));
    loop_.on_child_exit(pid, [this](ExitStatus) { schedule_trim(); });
  }

  void begin_admission(TlsConnection& peer) {
    write_all(peer.socket.get(), cat(kGreeting, ' ', kProtocolVersion, ' ', HVDRUN_VERSION, '\n'));
    const uint64_t id = ++last_client_;
    Client& client = clients_.try_emplace(id, loop_, std::move(peer.socket)).first->second;
    client.user = names_of(peer.certificate)[0];
    client.address = peer.address;
    client.cleanup_timer.start(kCleanupTimeout, [this, id] { send_availability(id); });
    await_request(id);
    send_availability_to_all();
  }

  void await_request(uint64_t id) {
    clients_.at(id).channel.await_request(
        [this, id](const std::optional<ReservationRequest>& request) {
          const Client& client = clients_.at(id);
          if (request && request->kind == Request::resume) return start_relay(id);
          if (!request || !client.replied || client.is_refused) return drop_client(id);
          request->kind == Request::wait ? handle_wait(id, *request) : handle_request(id, *request);
        });
  }

  // A job that follows another at once must find its slots free. One that is still there some time
  // after its launcher has left is waiting for that to come back.
  void send_availability_to_all() {
    const auto is_ending = [](const auto& job) {
      return !job.second.connection &&
             std::chrono::steady_clock::now() < job.second.disconnected + kCleanupTimeout;
    };
    if (std::ranges::any_of(jobs_, is_ending)) return;
    for (const auto& [id, client] : clients_) send_availability(id);
  }

  void send_availability(uint64_t id) {
    Client& client = clients_.at(id);
    if (std::exchange(client.replied, true)) return;
    if (const auto refusal = reason_to_refuse(client)) return refuse(id, *refusal);
    client.channel.send(AdmissionReply{.free_gpus = queue_.usable_gpus(pool_, std::nullopt),
                                       .unreserved_gpus = pool_.usable_gpus(),
                                       .all_gpus = pool_.all_usable_gpus(),
                                       .last_ticket = queue_.last_ticket()});
  }

  [[nodiscard]] bool is_allowed(const Client& client) const {
    return !spec_.users || std::ranges::count(*spec_.users, client.user) > 0;
  }

  [[nodiscard]] std::optional<AdmissionReply> reason_to_refuse(const Client& client) const {
    if (!is_allowed(client)) {
      return AdmissionReply{.kind = Reply::refused,
                            .problem = cat("its agent takes no jobs from ", client.user),
                            .fix = "ask to be added to its 'users'"};
    }
    if (stage_ == Stage::serving) return std::nullopt;
    return AdmissionReply{.kind = Reply::refused,
                          .problem = "its agent is draining, and takes no new job",
                          .fix = "use another host"};
  }

  // The launcher disconnects first, so that it is sure to have read the reason.
  void refuse(uint64_t id, const AdmissionReply& reply) {
    Client& client = clients_.at(id);
    log_(cat("refused ", client.user, " at ", client.address, ": ", reply.problem));
    client.channel.send(reply);
    client.is_refused = true;
    ++metrics_.jobs_refused;
    leave_queue(id);
  }

  void drop_client(uint64_t id) {
    clients_.erase(id);
    leave_queue(id);
    schedule_trim();
  }

  static std::string job_of(const Client& client, const ReservationRequest& request) {
    return cat(request.job_name.empty() ? "" : ' ' + in_quotes(request.job_name), " of ",
               client.user);
  }

  // The launcher repeats its request, so a drain or a change of `users` reaches it here too.
  void handle_wait(uint64_t id, const ReservationRequest& request) {
    Client& client = clients_.at(id);
    await_request(id);
    client.heartbeat.on_message();
    if (const auto refusal = reason_to_refuse(client)) return refuse(id, *refusal);
    if (client.standing) return client.channel.send(*client.standing);
    const auto [reservation, problem, fix, is_busy] = pool_.availability(request);
    if (!problem.empty() && !is_busy) {
      return refuse(id, {.kind = Reply::refused, .problem = problem, .fix = fix});
    }
    const std::string job = "a job" + job_of(client, request);
    log_(cat(job, " at ", client.address, " waits for ", counted(request.slots, "slot")));
    queue_.join(id, "a waiting job" + job_of(client, request), request);
    client.heartbeat.start(
        kQueueTimeout, [] {},
        [this, id, job] {
          log_(job + " has fallen silent, and leaves the queue");
          drop_client(id);
        });
    send_standings();
  }

  void leave_queue(uint64_t id) {
    if (queue_.leave(id)) send_standings();
  }

  void send_standings() {
    for (const auto& [id, standing] : queue_.standings(pool_)) {
      Client& client = clients_.at(id);
      if (std::exchange(client.standing, standing) != standing) client.channel.send(standing);
    }
  }

  // The job's agent checks that the launcher is its own. A drain waits for such jobs too.
  void start_relay(uint64_t id) {
    Client& client = clients_.at(id);
    try {
      if (is_allowed(client)) {
        const Fd socket = client.channel.release();
        const pid_t pid = spawn(own_process(kRelayArgument, socket.get(), socket.get()));
        loop_.on_child_exit(pid, [](ExitStatus) {});
        log_(cat(client.user, " at ", client.address, " reconnects to a job"));
      }
    } catch (const std::exception& error) {
      log_(cat("cannot reconnect ", client.user, ": ", error.what()));
    }
    drop_client(id);
  }

  void handle_request(uint64_t id, const ReservationRequest& request) {
    Client& client = clients_.at(id);
    const bool only_looks = request.kind == Request::look;
    auto [reservation, problem, fix, is_busy] = queue_.availability(pool_, request);
    const AdmissionReply reply = reason_to_refuse(client).value_or(
        AdmissionReply{.kind = problem.empty() || only_looks ? Reply::admitted : Reply::refused,
                       .is_busy = is_busy,
                       .problem = problem,
                       .fix = fix});
    if (reply.kind == Reply::refused) {
      refuse(id, reply);
      return await_request(id);
    }
    client.channel.send(reply);
    try {
      const uint64_t job = start_job(client.channel.release(), reservation);
      reservation.holder = cat("job ", job, job_of(client, request));
      log_(cat(reservation.holder, " at ", client.address,
               only_looks ? " checks this host" : " has " + describe(reservation)));
      if (!only_looks) pool_.reserve(job, reservation);
      if (!only_looks) ++metrics_.jobs_started;
    } catch (const std::exception& error) {
      log_(cat("cannot start a job of ", client.user, ": ", error.what()));
    }
    drop_client(id);
    send_standings();
  }

  uint64_t start_job(Fd socket, const ResourcePool::Reservation& reservation) {
    Watched connection(loop_, std::move(socket));
    ProcessSpec process = own_process(kAgentArgument, connection.get(), connection.get());
    process.environment[kVisibleGpus] = join(reservation.gpus, ",");
    process.environment[kCpuShareVariable] = join(pool_.cpu_share(reservation), ",");
    const pid_t pid = spawn(process);
    const uint64_t id = ++last_job_;
    connection.when_hung_up([this, id] {
      jobs_.at(id).connection.close();
      jobs_.at(id).disconnected = std::chrono::steady_clock::now();
    });
    jobs_[id] = {pid, std::move(connection)};
    loop_.on_child_exit(pid, [this, id](ExitStatus status) { end_job(id, status); });
    return id;
  }

  void end_job(uint64_t id, ExitStatus status) {
    log_(cat("job ", id, " is over", status.number() == 0 ? "" : ": its process " + status.text()));
    jobs_.erase(id);
    pool_.release(id);
    send_standings();
    send_availability_to_all();
    schedule_trim();
  }

  // The allocator would otherwise keep what the busiest moment needed.
  void schedule_trim() {
    trim_timer_.start(seconds(1), [] { ::malloc_trim(0); });
  }

  // Each call goes one step further: it drains, then stops the jobs, then kills them.
  void advance_shutdown() {
    drain_timer_.cancel();
    const std::string jobs = counted(std::ssize(jobs_), "job");
    if (stage_ == Stage::serving) {
      stage_ = Stage::draining;
      serving_.first.reset();
      log_(cat("draining: waiting for ", jobs, jobs_.empty() ? "" : "; another signal stops them"));
      announce_drain();
      if (spec_.drain_timeout) {
        drain_timer_.start(std::chrono::duration<double>(*spec_.drain_timeout),
                           [this] { advance_shutdown(); });
      }
      return;
    }
    // A job's agent passes SIGTERM to its launcher, which gives all hosts the grace period.
    const bool again = std::exchange(stage_, Stage::stopping) == Stage::stopping;
    log_(cat(again ? "killing " : "stopping ", jobs));
    for (const auto& [id, job] : jobs_) ::kill(job.pid, again ? SIGKILL : SIGTERM);
  }

  // The signal is repeated, because a job's agent that has only just started would miss it.
  void announce_drain() {
    for (const auto& [id, job] : jobs_) ::kill(job.pid, kDrainSignal);
    announce_timer_.start(seconds(1), [this] { announce_drain(); });
  }

  void reload() {
    try {
      const AgentSpec spec = read_spec_();
      const Credentials credentials = credentials_of(spec);
      listener_->replace_context(tls_context_of(credentials));
      metrics_.certificate_expiry = expiry_time_of(credentials.certificate);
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
  ResourcePool pool_;
  SlotQueue queue_;
  std::optional<TlsListener> listener_;
  AgentMetrics metrics_;
  std::optional<MetricsServer> metrics_server_;
  // The health service's processes watch the second end for the first to close.
  std::pair<Fd, Fd> serving_ = make_socket_pair();
  std::map<uint64_t, Client> clients_;
  std::map<uint64_t, Job> jobs_;
  uint64_t last_client_ = 0;
  uint64_t last_job_ = 0;
  Stage stage_ = Stage::serving;
  int refusals_ = 0;
  Timer refusal_timer_{loop_};
  Timer drain_timer_{loop_};
  Timer announce_timer_{loop_};
  Timer trim_timer_{loop_};
};

}  // namespace

void run_daemon(std::function<AgentSpec()> read_spec, std::function<void(const std::string&)> log) {
  // The daemon is never destroyed, because the TLS relay's thread may post to its loop until exit.
  (new Daemon(std::move(read_spec), std::move(log)))->run();
}

}  // namespace hvd
