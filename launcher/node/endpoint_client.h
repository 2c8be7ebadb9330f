// A node's way to its job's endpoint. Each call runs the loop until it has a result.
#pragma once

#include <string>
#include <vector>

#include "common/address.h"
#include "common/event_loop.h"
#include "config/job_spec.h"
#include "launcher/hosts/node_secret.h"

namespace hvd {

class EndpointClient {
 public:
  struct Connection {
    Fd socket;  // The greetings have been exchanged on it.
    std::string failure;
    bool secrets_differ = false;
  };

  EndpointClient(EventLoop& loop, const JobSpec& spec) : loop_(loop), spec_(spec) {}

  // Looks up the endpoint's name and the secret, either of which may appear late.
  void refresh(std::chrono::duration<double> limit);
  // Whether the endpoint is an address of this machine.
  [[nodiscard]] bool is_here() const;
  [[nodiscard]] bool is_resolved() const { return !addresses_.empty(); }
  // `token` is empty, or that of a call. It throws if the launcher has another version.
  Connection connect(const std::string& token, std::chrono::duration<double> limit);

 private:
  EventLoop& loop_;
  const JobSpec& spec_;
  std::vector<IpAddress> addresses_;
  NodeSecret secret_;
};

}  // namespace hvd
