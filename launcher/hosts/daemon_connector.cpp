#include <algorithm>
#include <deque>

#include "agent/gpus.h"
#include "common/resolver.h"
#include "common/strings.h"
#include "config/agent/agent_file.h"
#include "config/text/values.h"
#include "daemon/admission.h"
#include "daemon/credentials.h"
#include "launcher/hosts/agent_starter.h"
#include "launcher/hosts/connector.h"
#include "launcher/output/log.h"
#include "launcher/policy/placement.h"
#include "launcher/policy/worker_environment.h"

namespace hvd {
namespace {

// Look-ups under way at once, each of which takes a thread.
constexpr int kMaxLookUps = 64;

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
    return {cat("no agent answers on port ", port, " (", failure.text, ')'),
            "start hvdrun agent there, or give its port as --agent-port", true};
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
ReservationRequest claim_on(const JobSpec& spec, const Host& host, int ranks) {
  ReservationRequest claim{.slots = std::min(ranks, host.slots.value_or(ranks)),
                           .job_name = spec.name};
  const Environment variables = job_variables(spec, host);
  if (ranks > 0 && variables.contains(kVisibleGpus)) {
    claim.gpus = split_list(variables.at(kVisibleGpus));
    std::erase(*claim.gpus, "-1");  // The usual way to ask for none.
  }
  return claim;
}

// daemon/admission.h has the conversation.
class DaemonConnector : public Connector {
 public:
  DaemonConnector(EventLoop& loop, const JobSpec& spec, bool check_only, Handlers handlers)
      : loop_(loop),
        spec_(spec),
        only_looking_(check_only),
        handlers_(std::move(handlers)),
        credentials_(users_credentials(spec)),
        context_(tls_context_of(credentials_)),
        free_gpus_(spec.hosts.size()),
        unheard_(static_cast<int>(spec.hosts.size())) {
    if (expires_soon(credentials_.certificate)) {
      log_warning(cat("the certificate in ", credentials_.path, " expires on ",
                      expiry_of(credentials_.certificate), "; ", kHowToRenew));
    }
    for (int host = 0; host < std::ssize(spec.hosts); ++host) {
      attempts_.emplace_back(loop);
      start_clock(host);
      try_host(host);
    }
  }

  std::string trouble(int host) override {
    return attempts_[host].settled ? "" : attempts_[host].obstacle.text;
  }

  std::optional<HostError> shortage(int host) override { return attempts_[host].shortage; }

  [[nodiscard]] bool idle() const override { return true; }

 private:
  struct Attempt : HostAttempt {
    using HostAttempt::HostAttempt;

    std::unique_ptr<AdmissionChannel> line;
    std::optional<HostError> shortage;
    bool heard = false;  // It has made its offer, or never will.
  };

  // Makes a step of a host's attempt callable from any thread, even after the attempt has ended.
  template <typename Step>
  auto on_loop(int host, Step step) {
    return [this, &loop = loop_, alive = std::weak_ptr(alive_), host, step](auto result) {
      loop.post([this, alive, host, step, result = std::move(result)] {
        if (!alive.expired() && !attempts_[host].settled) (this->*step)(host, result);
      });
    };
  }

  [[nodiscard]] int port_of(int host) const {
    if (spec_.hosts[host].port != 0) return spec_.hosts[host].port;
    return spec_.connect.port != 0 ? spec_.connect.port : kAgentPort;
  }

  void start_clock(int host) {
    Attempt& attempt = attempts_[host];
    attempt.deadline.start(std::chrono::duration<double>(spec_.connect.start_timeout), [=, this] {
      give_up(host, timed_out(spec_.connect, trouble(host), attempts_[host].obstacle.fix));
    });
  }

  void try_host(int host) {
    to_look_up_.push_back(host);
    look_up_more();
  }

  void look_up_more() {
    for (; looking_up_ < kMaxLookUps && !to_look_up_.empty(); to_look_up_.pop_front()) {
      const int host = to_look_up_.front();
      ++looking_up_;
      loop_.in_background(
          [this, host, name = spec_.hosts[host].name, alive = std::weak_ptr(alive_)] {
            return Callback([this, host, alive, addresses = resolve_host(name)] {
              if (alive.expired()) return;
              --looking_up_;
              look_up_more();
              if (!attempts_[host].settled) dial(host, addresses);
            });
          });
    }
  }

  void dial(int host, const std::vector<IpAddress>& addresses) {
    if (addresses.empty())
      return stumble(host, {"its name does not resolve", "check the name", true});
    std::vector<std::string> texts(addresses.size());
    std::ranges::transform(addresses, texts.begin(), &IpAddress::text);
    log_progress(
        cat("reaching ", spec_.hosts[host].name, ": port ", port_of(host), " at ", join(texts)));
    tls_connect(texts, port_of(host), context_, on_loop(host, &DaemonConnector::connected),
                on_loop(host, &DaemonConnector::failed));
  }

  void failed(int host, const TlsFailure& failure) {
    stumble(host, diagnose_tls(failure, port_of(host)));
  }

  void stumble(int host, const HostError& obstacle) {
    if (!obstacle.retryable) return give_up(host, obstacle);
    Attempt& attempt = attempts_[host];
    attempt.obstacle = obstacle;
    attempt.pause.start(std::chrono::milliseconds(200) * std::min(++attempt.tries, 10),
                        [this, host] { try_host(host); });
  }

  void connected(int host, const std::shared_ptr<TlsConnection>& connection) {
    if (!connection->socket) return failed(host, connection->failure);
    const std::string& name = spec_.hosts[host].name;
    if (!is_for_host(connection->certificate, name)) {
      return give_up(host,
                     {"its agent's certificate is for " + join(names_of(connection->certificate)),
                      "use such a name, or add this one with hvdrun credentials --aliases"});
    }
    if (expires_soon(connection->certificate) && !std::exchange(warned_of_expiry_, true)) {
      log_warning(cat("the certificate of the agent on ", name, " expires on ",
                      expiry_of(connection->certificate), "; ", kHowToRenew));
    }
    attempts_[host].obstacle = {};
    await_greeting(host, std::move(connection->socket), [this, host](Fd socket) {
      attempts_[host].line = std::make_unique<AdmissionChannel>(loop_, std::move(socket));
      await_reply(host, [this, host](const AdmissionReply& offer) {
        free_gpus_[host] = offer.free_gpus;
        attempts_[host].deadline.cancel();
        hear(host);
      });
    });
  }

  void await_greeting(int host, Fd socket, const std::function<void(Fd)>& next) {
    attempts_[host].reader = std::make_unique<GreetingReader>(
        loop_, std::move(socket), [this, host, next](Greeting greeting) {
          if (!greeting.mismatch) return next(std::move(greeting.socket));
          give_up(host, {greeting.mismatch->text,
                         "install the same hvdrun on both, and restart the agent"});
        });
  }

  void await_reply(int host, const std::function<void(const AdmissionReply&)>& next) {
    attempts_[host].line->await_reply(
        [this, host, next](const std::optional<AdmissionReply>& answer) {
          if (!answer) return failed(host, {"no answer", true});
          answer->admitted ? next(*answer) : give_up(host, {answer->problem, answer->fix});
        });
  }

  void hear(int host) {
    if (!std::exchange(attempts_[host].heard, true) && --unheard_ == 0) claim_all();
  }

  // The job's agents will count only the GPUs that these claims get, which places the ranks the
  // same way again.
  void claim_all() {
    if (!only_looking_ && std::ranges::any_of(attempts_, &Attempt::settled)) return;
    for (size_t host = 0; host < attempts_.size(); ++host) {
      const auto named = claim_on(spec_, spec_.hosts[host], 1).gpus;
      if (named) free_gpus_[host] = static_cast<int>(named->size());
    }
    const Placement placement = place(spec_, free_gpus_);
    for (int host = 0; host < std::ssize(attempts_); ++host) {
      Attempt& attempt = attempts_[host];
      if (attempt.settled) continue;
      ReservationRequest claim =
          claim_on(spec_, spec_.hosts[host], static_cast<int>(placement.ranks_on[host].size()));
      claim.check_only = only_looking_;
      attempt.line->send(claim);
      start_clock(host);
      await_reply(host, [this, host, &attempt](const AdmissionReply& grant) {
        if (!grant.problem.empty()) attempt.shortage = {grant.problem, grant.fix};
        await_greeting(host, attempt.line->release(), [this, host](Fd socket) {
          settle(host);
          handlers_.on_reached(host, std::move(socket), false);
        });
      });
    }
  }

  void give_up(int host, const HostError& obstacle) {
    settle(host);
    handlers_.on_failed(host, obstacle);
    hear(host);
  }

  void settle(int host) {
    attempts_[host].settle();
    attempts_[host].line.reset();
  }

  EventLoop& loop_;
  const JobSpec& spec_;
  bool only_looking_;
  Handlers handlers_;
  Credentials credentials_;
  TlsContext context_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();
  std::deque<Attempt> attempts_;
  std::vector<int> free_gpus_;  // By host.
  std::deque<int> to_look_up_;
  int looking_up_ = 0;
  int unheard_;
  bool warned_of_expiry_ = false;
};

}  // namespace

std::unique_ptr<Connector> connect_to_standing_agents(EventLoop& loop, const JobSpec& spec,
                                                      bool check_only,
                                                      Connector::Handlers handlers) {
  return std::make_unique<DaemonConnector>(loop, spec, check_only, std::move(handlers));
}

}  // namespace hvd
