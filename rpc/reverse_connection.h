// Connections over TLS 1.3, keyed by a secret that a listener gives out in a ticket. Each end sees
// a plain socket. Agents call the launcher back in this way where a starter gives each no pipe of
// its own, such as one srun for all nodes, and they call each other for the tables of a rendezvous.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/fd.h"

namespace hvd {

// The agent's variable that holds its ticket, a blank, and its host's name.
inline constexpr const char* kTicketVariable = "HVDRUN_CALL_BACK";

class ReverseListener {
 public:
  // `on_call` runs on another thread, for each caller that has proved that it knows the secret.
  ReverseListener(Fd listener, std::function<void(Fd)> on_call);

  // Stops listening. Calls under way go on.
  void stop();

  // One word that lets an agent call. It holds the secret, so it must never be an argument.
  [[nodiscard]] std::string ticket(const std::vector<std::string>& addresses) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

struct Ticket {
  // Throws if `word` is not one.
  static Ticket parse(const std::string& word);

  std::string secret;
  uint16_t port = 0;
  std::vector<std::string> addresses;
};

// Tries all of the ticket's addresses at once. `on_done` runs on another thread, with the first
// connection, or with none and the reason.
void connect_back(const std::string& ticket, std::function<void(Fd, std::string failure)> on_done);
// The same, but it waits, and throws the reason.
Fd connect_back(const std::string& ticket);

}  // namespace hvd
