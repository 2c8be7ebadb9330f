// A job's place in the queues of standing agents, which outlasts any connection to them.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "daemon/admission.h"

namespace hvd {

struct QueuePlace {
  // This is told what the job waits for, once all its hosts have it in their queues.
  std::function<void(const std::string&)> on_waiting;
  std::optional<QueueTicket> ticket;  // The first connector draws it.
  bool is_waiting = false;
  // A new agent has an empty queue, so the job lets those with lower tickets come back first.
  bool has_lost_agent = false;
  std::string lost;  // If this is not empty, it says why the job has to join the queues again.
};

}  // namespace hvd
