#include "daemon/resource_pool.h"

#include <algorithm>

#include "common/strings.h"
#include "common/text.h"

namespace hvd {

ResourcePool::Availability ResourcePool::availability(const ReservationRequest& request) const {
  std::vector<std::string> gpus = free_gpus();
  if (request.slots > free_slots()) return too_few(request.slots, "slot", free_slots(), slots_);
  if (request.gpus) {
    for (const std::string& gpu : *request.gpus) {
      if (std::ranges::count(gpus, gpu) > 0) continue;
      if (std::ranges::count(gpus_, gpu) > 0) return in_use(cat("GPU ", gpu, " is taken"));
      return over_capacity(cat("its agent has no GPU ", in_quotes(gpu),
                               gpus_.empty() ? "" : ", only " + join(gpus_, ",")));
    }
    gpus = *request.gpus;
  } else if (!gpus_.empty()) {
    const int free = static_cast<int>(gpus.size());
    const int all = static_cast<int>(gpus_.size());
    if (request.slots > free) return too_few(request.slots, "GPU", free, all);
    gpus.resize(request.slots);
  }
  return {.reservation = {.slots = request.slots, .gpus = gpus}};
}

int ResourcePool::usable_gpus() const {
  return std::min(free_slots(), static_cast<int>(free_gpus().size()));
}

std::string ResourcePool::capacity() const {
  return cat(counted(slots_, "slot"), " and ", counted(std::ssize(gpus_), "GPU"));
}

int ResourcePool::free_slots() const {
  int free = slots_;
  for (const auto& [job, reservation] : reservations_) free -= reservation.slots;
  return free;
}

std::vector<std::string> ResourcePool::free_gpus() const {
  std::vector<std::string> free = gpus_;
  for (const auto& [job, reservation] : reservations_) {
    for (const std::string& gpu : reservation.gpus) std::erase(free, gpu);
  }
  return free;
}

ResourcePool::Availability ResourcePool::over_capacity(const std::string& problem) const {
  return {{.gpus = free_gpus()}, problem, "ask for what it has, or change its --slots or --gpus"};
}

ResourcePool::Availability ResourcePool::in_use(const std::string& problem) const {
  std::vector<std::string> holders;
  for (const auto& [job, held] : reservations_) {
    if (held.slots > 0) holders.push_back(cat(held.holder, " has ", describe(held)));
  }
  return {{.gpus = free_gpus()},
          cat(problem, " (", some_of(holders), ')'),
          "wait for a job to end, or ask for what is free"};
}

ResourcePool::Availability ResourcePool::too_few(int needed, const char* noun, int free,
                                                 int all) const {
  const std::string need =
      cat("the job needs ", counted(needed, noun), " there, and its agent has ");
  if (needed > all) return over_capacity(cat(need, all));
  return in_use(cat(need, free, " of ", all, " free"));
}

std::string describe(const ResourcePool::Reservation& reservation) {
  const auto& [holder, slots, gpus] = reservation;
  if (gpus.empty()) return counted(slots, "slot");
  return cat(counted(slots, "slot"), " and GPU", gpus.size() == 1 ? " " : "s ", join(gpus, ","));
}

}  // namespace hvd
