// Connects to each host's standing agent with mutual TLS, and reserves slots and GPUs there.
// daemon/admission.h has the conversation.
#include <algorithm>
#include <deque>

#include "agent/gpus.h"
#include "common/random.h"
#include "common/resolver.h"
#include "common/strings.h"
#include "config/agent/agent_file.h"
#include "config/text/values.h"
#include "daemon/admission.h"
#include "daemon/credentials.h"
#include "launcher/hosts/connector.h"
#include "launcher/hosts/queue_place.h"
#include "launcher/output/log.h"
#include "launcher/policy/placement.h"
#include "launcher/policy/slot_demand.h"
#include "launcher/policy/worker_environment.h"
#include "rpc/heartbeat.h"

namespace hvd {
namespace {

using Reply = AdmissionReply::Kind;

// Look-ups under way at once, each of which takes a thread.
constexpr int kMaxLookUps = 64;
constexpr std::chrono::seconds kAbsentHostPause{5};
// The jobs that waited for an agent which has restarted are all back within this time: the longest
// backoff of a dial, and the pause before a job joins the queues again.
constexpr std::chrono::seconds kRejoiningTime{4};

Credentials users_credentials(const JobSpec& spec) {
  std::string path = spec.connect.credentials;
  if (path.empty()) path = value_of(current_environment(), "HVDRUN_CREDENTIALS");
  if (path.empty()) {
    path = resolve_path("~/.config/hvdrun/user.pem");
    if (::access(path.c_str(), F_OK) != 0) {
      reject(
          "standing agents need your file from hvdrun credentials: give --credentials, or put "
          "it at ",
          path);
    }
  }
  Credentials credentials = read_credentials(path, Role::user);
  check_dates(credentials);
  return credentials;
}

HostError diagnose_tls(const TlsFailure& failure, int port) {
  if (!failure.reached) {
    return {.text = cat("no agent answers on port ", port, " (", failure.text, ')'),
            .fix = "start hvdrun agent there, or give its port as --agent-port",
            .retryable = true,
            .is_answer = contains(failure.text, "refused")};
  }
  if (failure.verification == X509_V_ERR_CERT_HAS_EXPIRED) {
    return {"its agent's certificate has expired", kHowToRenew};
  }
  if (failure.verification == X509_V_ERR_CERT_NOT_YET_VALID) {
    return {"its agent's certificate is not valid yet", "check this machine's clock"};
  }
  if (failure.verification != X509_V_OK) {
    return {cat("its agent's certificate is not a host's from your authority (", failure.text, ')'),
            "use credentials from the same directory as the host's"};
  }
  if (failure.reason == SSL_R_SSLV3_ALERT_CERTIFICATE_EXPIRED ||
      failure.reason == SSL_R_SSLV3_ALERT_BAD_CERTIFICATE) {
    return {"its agent takes your certificate to be out of date", "check that host's clock"};
  }
  if (failure.reason != 0) {
    return {cat("TLS with port ", port, " failed: ", failure.text),
            "check that this is the port of hvdrun agent"};
  }
  return {cat("the connection to port ", port, " ended early (", failure.text, ')'),
          "see the agent's log there"};
}

// An oversubscribed job packs its extra ranks into the slots that its host list gives.
ReservationRequest reservation_on(const JobSpec& spec, const Host& host, int ranks) {
  ReservationRequest request{.slots = std::min(ranks, host.slots.value_or(ranks)),
                             .job_name = spec.name};
  const Environment variables = job_variables(spec, host);
  if (ranks > 0 && variables.contains(kVisibleGpus)) {
    request.gpus = split_list(variables.at(kVisibleGpus));
    std::erase(*request.gpus, "-1");  // The usual way to ask for none.
  }
  return request;
}

HostError error_of(const AdmissionReply& reply) {
  return {.text = reply.problem, .fix = reply.fix, .is_busy = reply.is_busy};
}

class DaemonConnector : public Connector {
 public:
  explicit DaemonConnector(Request request)
      : Connector(std::move(request)),
        credentials_(users_credentials(spec_)),
        context_(tls_context_of(credentials_)),
        admissions_(spec_.hosts.size()),
        rejoining_(loop_),
        unanswered_(static_cast<int>(spec_.hosts.size())) {
    warned_of_expiry_ = request_.resumes;
    if (!request_.resumes && expires_soon(credentials_.certificate)) {
      log_warning(cat("the certificate in ", credentials_.path, " expires on ",
                      expiry_of(credentials_.certificate), "; ", kHowToRenew));
    }
    for (int host = 0; host < std::ssize(spec_.hosts); ++host) {
      start_timeout(host);
      try_host(host);
    }
  }

 private:
  struct Admission {
    std::unique_ptr<AdmissionChannel> channel;
    AdmissionReply available;                // The agent's first reply.
    std::optional<AdmissionReply> standing;  // Its latest word on the job's place in the queue.
    std::optional<Heartbeat> heartbeat;
    bool answered = false;  // The host has said what is available, or never will.
    // An elastic job waits without it, and goes on dialling it for as long.
    bool is_absent = false;
  };

  bool is_dialled(int host) { return !attempt(host).done || admissions_[host].is_absent; }

  [[nodiscard]] int port_of(int host) const {
    if (spec_.hosts[host].port != 0) return spec_.hosts[host].port;
    return spec_.connect.port != 0 ? spec_.connect.port : kAgentPort;
  }

  void try_host(int host) {
    to_look_up_.push_back(host);
    look_up_more();
  }

  void look_up_more() {
    for (; looking_up_ < kMaxLookUps && !to_look_up_.empty(); to_look_up_.pop_front()) {
      const int host = to_look_up_.front();
      ++looking_up_;
      scope_.in_background([name = spec_.hosts[host].name] { return resolve_host(name); },
                           [this, host](const std::vector<IpAddress>& addresses) {
                             --looking_up_;
                             look_up_more();
                             if (is_dialled(host)) dial(host, addresses);
                           });
    }
  }

  void dial(int host, const std::vector<IpAddress>& addresses) {
    if (addresses.empty()) {
      return retry(host, {"its name does not resolve", "check the name"},
                   [this, host] { try_host(host); });
    }
    std::vector<std::string> texts(addresses.size());
    std::ranges::transform(addresses, texts.begin(), &IpAddress::text);
    log_progress(
        cat("reaching ", spec_.hosts[host].name, ": port ", port_of(host), " at ", join(texts)));
    tls_connect(texts, port_of(host), context_,
                scope_.from_any_thread(std::bind_front(&DaemonConnector::on_handshake, this, host)),
                scope_.from_any_thread(std::bind_front(&DaemonConnector::on_failure, this, host)));
  }

  void on_failure(int host, const TlsFailure& failure) {
    if (!is_dialled(host)) return;
    const HostError error = diagnose_tls(failure, port_of(host));
    error.retryable ? retry(host, error, [this, host] { try_host(host); }) : fail(host, error);
  }

  void on_handshake(int host, const std::shared_ptr<TlsConnection>& connection) {
    if (!is_dialled(host)) return;
    if (!connection->socket) return on_failure(host, connection->failure);
    const std::string& name = spec_.hosts[host].name;
    if (!is_for_host(connection->certificate, name)) {
      return fail(host,
                  {"its agent's certificate is for " + join(names_of(connection->certificate)),
                   "use such a name, or add this one with hvdrun credentials --aliases"});
    }
    if (expires_soon(connection->certificate) && !std::exchange(warned_of_expiry_, true)) {
      log_warning(cat("the certificate of the agent on ", name, " expires on ",
                      expiry_of(connection->certificate), "; ", kHowToRenew));
    }
    attempt(host).error = {};
    await_greeting(host, std::move(connection->socket), [this, host](Fd socket) {
      admissions_[host].channel = std::make_unique<AdmissionChannel>(loop_, std::move(socket));
      if (request_.resumes) return request_relay(host);
      await_reply(host, [this, host](const AdmissionReply& available) {
        if (attempt(host).done) return on_return(host);
        admissions_[host].available = available;
        attempt(host).deadline.cancel();
        note_answered(host);
      });
    });
  }

  void on_return(int host) {
    const bool rejoins = admissions_[host].is_absent && request_.queue->is_waiting;
    rejoins ? lose_place(host, "its agent is back") : dial_later(host);
  }

  void dial_later(int host) {
    admissions_[host].channel.reset();
    if (!admissions_[host].is_absent) return;
    attempt(host).backoff.start(kAbsentHostPause, [this, host] { try_host(host); });
  }

  void request_relay(int host) {
    admissions_[host].channel->send(ReservationRequest{.kind = ReservationRequest::Kind::resume});
    await_greeting(host, admissions_[host].channel->release(),
                   [this, host](Fd socket) { succeed(host, {.socket = std::move(socket)}); });
  }

  void await_greeting(int host, Fd socket, const std::function<void(Fd)>& next) {
    attempt(host).reader = std::make_unique<GreetingReader>(
        loop_, std::move(socket), [this, host, next](Greeting greeting) {
          if (!is_unusable(greeting)) return next(std::move(greeting.socket));
          fail(host,
               {greeting.mismatch->text, "install the same hvdrun on both, and restart the agent"});
        });
  }

  void await_reply(int host, const std::function<void(const AdmissionReply&)>& next) {
    admissions_[host].channel->await_reply(
        [this, host, next](const std::optional<AdmissionReply>& reply) {
          if (!reply) return on_failure(host, {.text = "no answer", .reached = true});
          reply->kind == Reply::admitted ? next(*reply) : fail(host, error_of(*reply));
        });
  }

  void note_answered(int host) {
    if (std::exchange(admissions_[host].answered, true) || --unanswered_ > 0) return;
    request_.queue != nullptr ? join_queue() : reserve_all();
  }

  [[nodiscard]] std::optional<int> named_gpus(int host) const {
    const auto named = reservation_on(spec_, spec_.hosts[host], 1).gpus;
    return named ? std::optional(static_cast<int>(named->size())) : std::nullopt;
  }

  // The job's agents will count only the GPUs that these reservations get, so the job places its
  // ranks the same way again.
  void reserve_all() {
    if (any_failed_ && !request_.check_only) return;
    std::vector<int> gpus;
    for (int host = 0; host < std::ssize(admissions_); ++host) {
      const AdmissionReply& available = admissions_[host].available;
      gpus.push_back(named_gpus(host).value_or(request_.has_precedence ? available.unreserved_gpus
                                                                       : available.free_gpus));
    }
    const Placement placement = place(spec_, gpus);
    for (int host = 0; host < std::ssize(admissions_); ++host) {
      if (attempt(host).done) continue;
      reserve(host, static_cast<int>(placement.ranks_on[host].size()));
      await_reply(host, std::bind_front(&DaemonConnector::on_admitted, this, host));
    }
  }

  void reserve(int host, int ranks) {
    ReservationRequest reservation = reservation_on(spec_, spec_.hosts[host], ranks);
    if (request_.check_only) reservation.kind = ReservationRequest::Kind::look;
    if (request_.has_precedence) reservation.ticket = QueueTicket{};
    if (request_.queue != nullptr) reservation.ticket = request_.queue->ticket;
    admissions_[host].channel->send(reservation);
    start_timeout(host);
  }

  void on_admitted(int host, const AdmissionReply& reply) {
    std::optional<HostError> launch_error;
    if (!reply.problem.empty() && !(reply.is_busy && spec_.queue)) launch_error = error_of(reply);
    await_greeting(host, admissions_[host].channel->release(),
                   [this, host, launch_error](Fd socket) {
                     succeed(host, {.socket = std::move(socket), .launch_error = launch_error});
                   });
  }

  void join_queue() {
    if (any_failed_ && !spec_.elastic.wanted()) return;
    std::optional<QueueTicket>& ticket = request_.queue->ticket;
    std::vector<SlotDemand::Gpus> gpus;
    int64_t last_ticket = 0;
    for (int host = 0; host < std::ssize(admissions_); ++host) {
      const AdmissionReply& available = admissions_[host].available;
      const std::optional<int> named = named_gpus(host);
      gpus.push_back({named.value_or(available.all_gpus), named.has_value()});
      last_ticket = std::max(last_ticket, available.last_ticket);
    }
    if (!ticket) {
      ticket = {std::min(last_ticket + 1, QueueTicket::kMaxNumber),
                std::stoll(random_hex(7), nullptr, 16)};
    }
    if (request_.queue->has_lost_agent) {
      rejoining_.start(kRejoiningTime, [this] {
        request_.queue->has_lost_agent = false;
        review_soon();
      });
    }
    const SlotDemand& demand = demand_.emplace(spec_, gpus);
    for (int host = 0; host < std::ssize(admissions_); ++host) {
      if (attempt(host).done) continue;
      ReservationRequest request = reservation_on(spec_, spec_.hosts[host], demand.wanted(host));
      request.kind = ReservationRequest::Kind::wait;
      request.ticket = ticket;
      const Callback send = [this, host, request] { admissions_[host].channel->send(request); };
      send();
      admissions_[host].heartbeat.emplace(loop_).start(
          kQueueTimeout, send, [this, host] { lose_place(host, "its agent does not answer"); });
      await_standing(host);
    }
    review_soon();
  }

  void await_standing(int host) {
    admissions_[host].channel->await_reply([this, host](std::optional<AdmissionReply> reply) {
      Admission& admission = admissions_[host];
      if (!reply) return lose_place(host, "the connection to its agent has closed");
      if (reply->kind == Reply::admitted) return on_admitted(host, *reply);
      if (reply->kind == Reply::refused) {
        return admission.standing ? lose_place(host, reply->problem) : fail(host, error_of(*reply));
      }
      if (admission.heartbeat) admission.heartbeat->on_message();
      if (std::exchange(admission.standing, reply) != reply) review_soon();
      await_standing(host);
    });
  }

  void lose_place(int host, const std::string& why) {
    std::string& lost = request_.queue->lost;
    if (lost.empty()) lost = cat(spec_.hosts[host].name, ": ", why);
    request_.queue->has_lost_agent = true;
  }

  // A review looks at all hosts, so one serves all the replies that have come together.
  void review_soon() {
    if (!demand_ || std::exchange(is_review_due_, true)) return;
    scope_.post([this] {
      is_review_due_ = false;
      if (demand_ && (!any_failed_ || spec_.elastic.wanted())) review(*demand_);
    });
  }

  void review(const SlotDemand& demand) {
    std::vector<SlotDemand::Offer> offers(admissions_.size());
    std::vector<std::string> awaited;
    std::string why;
    for (int host = 0; host < std::ssize(admissions_); ++host) {
      if (attempt(host).done) continue;
      const std::optional<AdmissionReply>& standing = admissions_[host].standing;
      if (!standing) return;
      offers[host] = {true, standing->kind == Reply::ready, standing->free_gpus};
      if (offers[host].is_ready) continue;
      awaited.push_back(spec_.hosts[host].name);
      if (why.empty()) why = standing->problem;
    }
    if (const std::string shortage = demand.shortage(offers); !shortage.empty()) {
      return leave_queue({}, {shortage, "list more hosts, or ask for fewer ranks"});
    }
    if (const auto ranks = demand.grant(offers)) {
      if (!request_.queue->has_lost_agent) leave_queue(*ranks, {"the job starts without it"});
      return;
    }
    request_.queue->is_waiting = true;
    request_.queue->on_waiting(cat("waiting for slots on ", some_of(awaited), ": ",
                                   awaited.size() > 1 ? cat("on ", awaited[0], ' ') : "", why));
  }

  // Takes slots for `ranks`, which is by host. Each other host fails with `error`.
  void leave_queue(const std::map<int, int>& ranks, const HostError& error) {
    demand_.reset();
    request_.queue->is_waiting = false;
    for (int host = 0; host < std::ssize(admissions_); ++host) {
      admissions_[host].is_absent = false;
      if (attempt(host).done) continue;
      admissions_[host].heartbeat.reset();
      ranks.contains(host) ? reserve(host, ranks.at(host)) : fail(host, error);
    }
  }

  void fail(int host, const HostError& error) override {
    if (attempt(host).done) return dial_later(host);
    any_failed_ = true;
    admissions_[host].heartbeat.reset();
    admissions_[host].is_absent =
        request_.queue != nullptr && spec_.elastic.wanted() && !admissions_[host].answered;
    Connector::fail(host, error);
    dial_later(host);
    note_answered(host);
    review_soon();
  }

  Credentials credentials_;
  TlsContext context_;
  std::vector<Admission> admissions_;  // By host.
  Timer rejoining_;
  int unanswered_;
  std::optional<SlotDemand> demand_;  // While the job is in the hosts' queues.
  bool is_review_due_ = false;
  std::deque<int> to_look_up_;
  int looking_up_ = 0;
  bool any_failed_ = false;
  bool warned_of_expiry_ = false;
};

bool detect_credentials(JobSpec& spec, const Environment& /*environment*/) {
  return !spec.connect.credentials.empty();
}

void reject_user_names(const JobSpec& spec, const Environment& /*environment*/) {
  for (const Host& host : spec.hosts) {
    if (host.user.empty()) continue;
    reject("a standing agent runs jobs as its own user, so write ", host.name, " without ",
           host.user, '@');
  }
}

}  // namespace

// A host's other two open files are those of its TLS relay.
extern const ConnectorType kDaemonConnector{.via = Via::agent,
                                            .reserves_slots = true,
                                            .files_per_host = 4,
                                            .detect = detect_credentials,
                                            .validate = reject_user_names,
                                            .create = create_connector<DaemonConnector>};

}  // namespace hvd
