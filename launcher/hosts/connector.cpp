#include "launcher/hosts/connector.h"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <deque>

#include "common/error.h"
#include "common/io.h"
#include "common/resolver.h"
#include "common/resource_limits.h"
#include "common/strings.h"
#include "launcher/hosts/agent_starter.h"
#include "launcher/output/log.h"
#include "proto/greeting.h"

namespace hvd {
namespace {

bool resolves_to_us(const std::string& name) {
  const auto ours = interface_addresses();
  return std::ranges::any_of(resolve_host(name), [&](const IpAddress& address) {
    return address.is_loopback() ||
           std::ranges::count(ours, address, &InterfaceAddress::address) > 0;
  });
}

class SshConnector : public Connector {
 public:
  SshConnector(EventLoop& loop, const JobSpec& spec, Handlers handlers)
      : loop_(loop), spec_(spec), handlers_(std::move(handlers)) {
    for (size_t i = 0; i < spec.hosts.size(); ++i) attempts_.emplace_back(loop);
    begin_more_soon();
  }

  std::string trouble(int host) override {
    Attempt& attempt = attempts_[host];
    const std::string said = attempt.starter ? last_lines(attempt.starter->errors()) : "";
    return said.empty() && !attempt.settled ? attempt.obstacle.text : said;
  }

  [[nodiscard]] bool idle() const override { return running_ == 0; }

 private:
  struct Attempt : HostAttempt {
    using HostAttempt::HostAttempt;

    std::unique_ptr<ChildProcess> starter;
  };

  void begin_more_soon() {
    loop_.post([this, alive = std::weak_ptr(alive_)] {
      if (!alive.expired()) begin_more();
    });
  }

  void begin_more() {
    while (under_way_ < kFanOut && next_ < std::ssize(attempts_)) {
      const int host = next_++;
      ++under_way_;
      attempts_[host].deadline.start(std::chrono::duration<double>(spec_.connect.start_timeout),
                                     [this, host] { time_out(host); });
      try_host(host);
    }
  }

  void try_host(int index) {
    const Host& host = spec_.hosts[index];
    if (is_own_name(host)) return start(index, true);
    // With a user or a port of its own, an address of this machine means another place on it.
    if (spec_.connect.via == Via::command || !host.user.empty() || host.port != 0) {
      return start(index, false);
    }
    loop_.in_background(
        [this, index, name = host.name, alive = std::weak_ptr(alive_)]() -> Callback {
          return [this, index, alive, local = resolves_to_us(name)] {
            if (!alive.expired()) start(index, local);
          };
        });
  }

  void start(int host, bool local) {
    if (attempts_[host].settled) return;
    try {
      start_process(host, local);
    } catch (const LimitReached& error) {
      attempts_[host].obstacle = {error.what(), "raise it on the launcher's machine", true};
      retry_or_give_up(host);
    } catch (const Error& error) {
      give_up(host, {error.what(), "it is needed on this machine, to reach the host"});
    }
  }

  void start_process(int host, bool local) {
    Attempt& attempt = attempts_[host];
    // ssh takes a socket for its standard streams as well as pipes, so gRPC needs no relay here.
    auto [ours, theirs] = make_socket_pair();
    ProcessSpec process{
        .environment = current_environment(), .input = theirs.get(), .output = theirs.get()};
    if (local) {
      process.arguments = {"hvdrun", kAgentArgument};
      process.program = own_executable();
    } else {
      process.arguments = remote_shell(spec_.connect, spec_.hosts[host]);
      process.signal_when_orphaned = SIGTERM;
      // Nothing follows this line until the agent has greeted, so sh cannot read too far.
      write_all(ours.get(), agent_script(spec_.connect, kAgentArgument) + '\n');
    }
    log_progress(cat("reaching ", spec_.hosts[host].name, ": ", shell_join(process.arguments)));
    attempt.starter = std::make_unique<ChildProcess>(
        loop_, process, [this, host, program = process.arguments[0]](ExitStatus status) {
          ended(host, program, status);
        });
    ++running_;
    attempt.reader = std::make_unique<GreetingReader>(
        loop_, std::move(ours), [this, host, local](Greeting greeting) {
          if (greeting.mismatch) return give_up(host, *greeting.mismatch);
          settle(host);
          handlers_.on_reached(host, std::move(greeting.socket), local);
        });
  }

  void ended(int host, const std::string& program, ExitStatus status) {
    --running_;
    Attempt& attempt = attempts_[host];
    if (attempt.settled) return;
    attempt.obstacle = diagnose(spec_.connect, program, status, attempt.starter->errors());
    retry_or_give_up(host);
  }

  void retry_or_give_up(int host) {
    Attempt& attempt = attempts_[host];
    // The pause also lets a greeting that came just before the exit be read.
    const std::chrono::milliseconds pause(attempt.obstacle.retryable ? 200 : 20);
    attempt.pause.start(pause * std::min(++attempt.tries, 10), [this, host, &attempt] {
      attempt.obstacle.retryable ? try_host(host) : give_up(host, attempt.obstacle);
    });
  }

  void time_out(int host) {
    give_up(host, timed_out(spec_.connect, trouble(host), attempts_[host].obstacle.fix));
  }

  void give_up(int host, const HostError& obstacle) {
    Attempt& attempt = attempts_[host];
    if (attempt.starter && attempt.starter->running()) --running_;
    attempt.starter.reset();
    settle(host);
    handlers_.on_failed(host, obstacle);
  }

  void settle(int host) {
    attempts_[host].settle();
    --under_way_;
    begin_more_soon();
  }

  EventLoop& loop_;
  const JobSpec& spec_;
  Handlers handlers_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();
  std::deque<Attempt> attempts_;
  int next_ = 0;
  int under_way_ = 0;
  int running_ = 0;
};

}  // namespace

std::unique_ptr<Connector> connect_each(EventLoop& loop, const JobSpec& spec,
                                        Connector::Handlers handlers) {
  return std::make_unique<SshConnector>(loop, spec, std::move(handlers));
}

HostError timed_out(const JobSpec::Connect& connect, const std::string& trouble,
                    const std::string& fix) {
  return {cat("not reached in ", connect.start_timeout, " s", trouble.empty() ? "" : ": ", trouble),
          cat(fix.empty() ? "check that the host is up and lets you in" : fix,
              "; --start-timeout allows more time")};
}

bool is_batch_node_alone(const JobSpec& spec) {
  return spec.hosts.size() == 1 && is_own_name(spec.hosts[0]) && in_batch_script();
}

bool in_batch_script() {
  return std::getenv("SLURMD_NODENAME") != nullptr && std::getenv("SLURM_STEP_ID") == nullptr;
}

bool is_own_name(const Host& host) {
  const char* node = std::getenv("SLURMD_NODENAME");
  return host.user.empty() && host.port == 0 &&
         (host.name == "localhost" || host.name == host_name() ||
          (node != nullptr && host.name == node));
}

}  // namespace hvd
