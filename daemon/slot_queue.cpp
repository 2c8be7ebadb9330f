#include "daemon/slot_queue.h"

#include <algorithm>

#include "common/strings.h"
#include "common/text.h"

namespace hvd {

void SlotQueue::join(uint64_t client, const std::string& holder,
                     const ReservationRequest& request) {
  const QueueTicket ticket = request.ticket.value();
  waiters_[{ticket, client}] = {holder, request};
  last_ticket_ = std::max(last_ticket_, ticket.number);
}

bool SlotQueue::leave(uint64_t client) {
  return std::erase_if(waiters_, [&](const auto& each) { return each.first.second == client; }) > 0;
}

ResourcePool::Availability SlotQueue::availability(const ResourcePool& pool,
                                                   const ReservationRequest& request) const {
  return rest_for(pool, request.ticket).availability(request);
}

int SlotQueue::usable_gpus(const ResourcePool& pool, std::optional<QueueTicket> ticket) const {
  return rest_for(pool, ticket).usable_gpus();
}

std::map<uint64_t, AdmissionReply> SlotQueue::standings(const ResourcePool& pool) const {
  std::map<uint64_t, AdmissionReply> replies;
  Rest rest{pool};
  for (const auto& [key, waiter] : waiters_) {
    const std::string problem = rest.availability(waiter.request).problem;
    replies[key.second] = {
        .kind = problem.empty() ? AdmissionReply::Kind::ready : AdmissionReply::Kind::waiting,
        .free_gpus = rest.usable_gpus(),
        .problem = problem};
    rest.serve(key.second, waiter);
  }
  return replies;
}

SlotQueue::Rest SlotQueue::rest_for(const ResourcePool& pool,
                                    std::optional<QueueTicket> ticket) const {
  Rest rest{pool};
  for (const auto& [key, waiter] : waiters_) {
    if (ticket && key.first >= *ticket) break;
    rest.serve(key.second, waiter);
  }
  return rest;
}

void SlotQueue::Rest::serve(uint64_t client, const Waiter& waiter) {
  if (waiter.request.slots == 0) return;
  ResourcePool::Availability found = availability(waiter.request);
  if (!found.problem.empty()) {
    if (unserved++ == 0) first_unserved = waiter.holder;
    return;
  }
  found.reservation.holder = waiter.holder;
  pool.reserve(~client, found.reservation);  // The numbers of jobs count up from 1.
}

ResourcePool::Availability SlotQueue::Rest::availability(const ReservationRequest& request) const {
  ResourcePool::Availability found = pool.availability(request);
  const bool never_fits = !found.problem.empty() && !found.is_busy;
  if (unserved == 0 || request.slots == 0 || never_fits) return found;
  found.problem = cat("the job is behind ", first_unserved,
                      unserved > 1 ? cat(" and ", unserved - 1, " more") : "");
  found.fix = "add --queue to wait for your turn";
  found.is_busy = true;
  return found;
}

}  // namespace hvd
