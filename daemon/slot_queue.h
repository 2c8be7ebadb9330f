// The jobs that wait for a host's slots. It touches no socket or process.
//
// Tickets are Lamport timestamps: a launcher draws a number above the highest that any of its hosts
// has seen. So a job comes after all that already wait for one of its hosts, whatever any clock
// says, and every host has its queue in the same order.
//
// Waiting jobs hold nothing. What is free is counted out to them in that order, anew after each
// change, up to the first that does not fit. The job with the lowest ticket therefore waits only
// for jobs that run, which rules out deadlock.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "daemon/resource_pool.h"

namespace hvd {

class SlotQueue {
 public:
  // The request must have a ticket. Messages name the job by `holder`.
  void join(uint64_t client, const std::string& holder, const ReservationRequest& request);
  // Returns whether the client was waiting.
  bool leave(uint64_t client);
  [[nodiscard]] size_t size() const { return waiters_.size(); }
  [[nodiscard]] int64_t last_ticket() const { return last_ticket_; }

  // These two are those of the pool, once the jobs with lower tickets have had their turn.
  [[nodiscard]] ResourcePool::Availability availability(const ResourcePool& pool,
                                                        const ReservationRequest& request) const;
  [[nodiscard]] int usable_gpus(const ResourcePool& pool, std::optional<QueueTicket> ticket) const;
  // Returns what to tell each client that waits.
  [[nodiscard]] std::map<uint64_t, AdmissionReply> standings(const ResourcePool& pool) const;

 private:
  struct Waiter {
    std::string holder;
    ReservationRequest request;
  };
  // What some of the waiters leave for the jobs behind them.
  struct Rest {
    ResourcePool pool;
    int unserved = 0;  // The first that does not fit, and those behind it.
    std::string first_unserved;

    void serve(uint64_t client, const Waiter& waiter);
    [[nodiscard]] ResourcePool::Availability availability(const ReservationRequest& request) const;
    [[nodiscard]] int usable_gpus() const { return unserved > 0 ? 0 : pool.usable_gpus(); }
  };

  [[nodiscard]] Rest rest_for(const ResourcePool& pool, std::optional<QueueTicket> ticket) const;

  std::map<std::pair<QueueTicket, uint64_t>, Waiter> waiters_;  // By ticket and client.
  int64_t last_ticket_ = 0;
};

}  // namespace hvd
