// A connector gets agents running on hosts, and hands over a connected socket to each. To add a way
// of reaching hosts, define a ConnectorType in a file of its own, and list it in connector.cpp.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "common/address.h"
#include "common/callback_scope.h"
#include "config/job_spec.h"
#include "launcher/hosts/agent_starter.h"

namespace hvd {

namespace pb {
class Prepare;
}
class LoginTurn;
class NodeServer;
struct QueuePlace;

struct AgentSocket {
  Fd socket;
  bool local = false;  // The agent is on the launcher's machine, and needs none of its variables.
  // Why a host that was connected only to be checked would refuse the job itself.
  std::optional<HostError> launch_error;
};

// Hosts are indices into `spec.hosts`.
class Connector {
 public:
  struct Request {
    EventLoop& loop;
    const JobSpec& spec;
    int host = 0;  // The one host to connect, if the type has a connector for each.
    bool check_only = false;
    // The connector starts relays to agents that run already (proto/resume.h), and tries once.
    bool resumes = false;
    bool outlives_launcher = false;  // The agents must not be signalled when the launcher dies.
    NodeServer* nodes = nullptr;
    QueuePlace* queue = nullptr;  // With it the hosts wait for their slots, for any time.
    bool has_precedence = false;  // The job comes before those that wait for the hosts' slots.
    LoginTurn* turn = nullptr;    // The first try has it. It is valid until the host's call below.
    // Each host gets one of these calls within the start timeout, and never from the constructor.
    std::function<void(int host, AgentSocket)> on_connected;
    std::function<void(int host, const HostError&)> on_failed;
  };

  virtual ~Connector() = default;

  // Adds what is special about this route to a connected agent's first command.
  virtual void amend(pb::Prepare& /*command*/) const {}
  // The latest error that is known of the host, or nothing.
  virtual std::string last_error(int host);
  // The agent has been reached again, and its first connection is of no more use.
  virtual void on_replaced() {}
  // Whether every process that the connector started has ended.
  [[nodiscard]] virtual bool idle() const { return true; }

 protected:
  // The tries to connect one host.
  struct Attempt {
    explicit Attempt(EventLoop& loop) : deadline(loop), backoff(loop) {}

    Timer deadline;
    Timer backoff;
    std::unique_ptr<GreetingReader> reader;
    HostError error;  // Of the last try.
    int tries = 0;
    bool done = false;
  };

  explicit Connector(Request request)
      : request_(std::move(request)), loop_(request_.loop), spec_(request_.spec), scope_(loop_) {}

  Attempt& attempt(int host) { return attempts_.try_emplace(host, loop_).first->second; }
  // The host fails unless it has succeeded by the end of the start timeout.
  void start_timeout(int host);
  // Calls `try_again` after a backoff that grows with each try.
  void retry(int host, const HostError& error, Callback try_again);
  // Any version of a relay will do.
  [[nodiscard]] bool is_unusable(const Greeting& greeting) const {
    return greeting.mismatch && !request_.resumes;
  }
  void succeed(int host, AgentSocket agent);
  virtual void fail(int host, const HostError& error);

  Request request_;
  EventLoop& loop_;
  const JobSpec& spec_;
  CallbackScope scope_;

 private:
  void end_attempt(int host);

  std::map<int, Attempt> attempts_;
};

struct ConnectorType {
  Via via = Via::unset;
  bool one_per_host = false;    // Otherwise one connector serves all the hosts of its spec.
  bool reserves_slots = false;  // The job cannot grow beyond the slots that it first asked for.
  int files_per_host = 0;       // The launcher's open files, of which a link has two.
  // Whether this type suits a job that names none. If so, it may complete `spec.connect`.
  bool (*detect)(JobSpec& spec, const Environment& environment) = nullptr;
  // Throws if the job cannot use this type.
  void (*validate)(const JobSpec& spec, const Environment& environment) = nullptr;
  std::unique_ptr<Connector> (*create)(Connector::Request request) = nullptr;
};

// The `create` of a ConnectorType.
template <typename Derived>
std::unique_ptr<Connector> create_connector(Connector::Request request) {
  return std::make_unique<Derived>(std::move(request));
}

// Sets `spec.connect.via` unless the job names one, and throws if the job cannot use it.
void choose_connector(JobSpec& spec, const Environment& environment);
const ConnectorType& connector_type(Via via);

// Whether the name is plainly this machine's, without asking a resolver.
bool is_own_name(const Host& host);
bool is_own_address(const IpAddress& address);

}  // namespace hvd
