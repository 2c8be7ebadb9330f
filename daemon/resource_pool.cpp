#include "daemon/resource_pool.h"

#include <algorithm>
#include <set>

#include "common/strings.h"
#include "common/text.h"

namespace hvd {
namespace {

std::string need_of(int count, const char* noun) {
  return cat("the job needs ", counted(count, noun), " there, and its agent has ");
}

}  // namespace

// What can never fit is looked for first, so that nobody waits for it.
ResourcePool::Availability ResourcePool::availability(const ReservationRequest& request) const {
  const int slots = request.slots;
  const int all_gpus = static_cast<int>(gpus_.size());
  const int any_gpus = request.gpus || gpus_.empty() ? 0 : slots;
  std::vector<std::string> gpus = request.gpus.value_or(std::vector<std::string>());
  if (slots > slots_) return over_capacity(cat(need_of(slots, "slot"), slots_));
  if (any_gpus > all_gpus) return over_capacity(cat(need_of(slots, "GPU"), all_gpus));
  for (const std::string& gpu : gpus) {
    if (std::ranges::count(gpus_, gpu) > 0) continue;
    return over_capacity(cat("its agent has no GPU ", in_quotes(gpu),
                             gpus_.empty() ? "" : ", only " + join(gpus_, ",")));
  }

  const std::vector<std::string> free = free_gpus();
  if (slots > free_slots()) {
    return in_use(cat(need_of(slots, "slot"), free_slots(), " of ", slots_, " free"));
  }
  if (any_gpus > std::ssize(free)) {
    return in_use(cat(need_of(slots, "GPU"), free.size(), " of ", all_gpus, " free"));
  }
  for (const std::string& gpu : gpus) {
    if (std::ranges::count(free, gpu) == 0) return in_use(cat("GPU ", gpu, " is taken"));
  }
  gpus.insert(gpus.end(), free.begin(), free.begin() + any_gpus);
  return {.reservation = {.slots = choose_slots(slots, gpus), .gpus = gpus}};
}

// A slot's cores are near the GPU of the same number.
std::vector<int> ResourcePool::choose_slots(int count, const std::vector<std::string>& gpus) const {
  std::vector<bool> is_taken(slots_);
  for (const auto& [job, reservation] : reservations_) {
    for (const int slot : reservation.slots) is_taken[slot] = true;
  }
  std::vector<int> slots;
  const auto take = [&](int slot) {
    if (std::ssize(slots) == count || slot >= slots_ || is_taken[slot]) return;
    is_taken[slot] = true;
    slots.push_back(slot);
  };
  for (const std::string& gpu : gpus) {
    take(static_cast<int>(std::ranges::find(gpus_, gpu) - gpus_.begin()));
  }
  for (int slot = 0; slot < slots_; ++slot) take(slot);
  return slots;
}

Cpus ResourcePool::cpu_share(const Reservation& reservation) const {
  if (std::ssize(reservation.slots) == slots_) return {};
  std::set<int> cpus;
  for (const int slot : reservation.slots)
    cpus.insert((*cpus_)[slot].begin(), (*cpus_)[slot].end());
  return {cpus.begin(), cpus.end()};
}

int ResourcePool::all_usable_gpus() const {
  return std::min(slots_, static_cast<int>(gpus_.size()));
}

int ResourcePool::usable_gpus() const {
  return std::min(free_slots(), static_cast<int>(free_gpus().size()));
}

std::string ResourcePool::capacity() const {
  return cat(counted(slots_, "slot"), " and ", counted(std::ssize(gpus_), "GPU"));
}

int ResourcePool::free_slots() const {
  int free = slots_;
  for (const auto& [job, reservation] : reservations_)
    free -= static_cast<int>(reservation.slots.size());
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
    if (!held.slots.empty()) holders.push_back(cat(held.holder, " has ", describe(held)));
  }
  return {{.gpus = free_gpus()},
          cat(problem, " (", some_of(holders), ')'),
          "add --queue to wait for your turn, or ask for what is free",
          true};
}

std::string describe(const ResourcePool::Reservation& reservation) {
  const auto& [holder, slots, gpus] = reservation;
  if (gpus.empty()) return counted(std::ssize(slots), "slot");
  return cat(counted(std::ssize(slots), "slot"), " and GPU", gpus.size() == 1 ? " " : "s ",
             join(gpus, ","));
}

}  // namespace hvd
