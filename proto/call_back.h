// For a starter that gives each agent no pipe of its own, such as one srun for all nodes: agents
// connect to the launcher, over TLS 1.3 keyed by a secret that only they and it know. Each end
// relays between TLS and a socket pair, so gRPC runs the same as on any other route.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/fd.h"

namespace hvd {

// The agent's variable that holds its ticket, a blank, and its host's name.
inline constexpr const char* kCallBackVariable = "HVDRUN_CALL_BACK";

class CallBackListener {
 public:
  // `on_call` runs on another thread, for each caller that has proved that it knows the secret.
  CallBackListener(Fd listener, std::function<void(Fd)> on_call);

  // Stops listening. Calls under way go on.
  void stop();

  // One word that lets an agent call. It holds the secret, so it must never be an argument.
  [[nodiscard]] std::string ticket(const std::vector<std::string>& addresses) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// Tries all of the ticket's addresses at once, and returns the first connection to the launcher.
Fd call_back(const std::string& ticket);

}  // namespace hvd
