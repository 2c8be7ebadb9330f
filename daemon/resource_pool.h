// Which job holds which of a host's slots, GPUs and cores. It touches no socket or process.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "agent/cores.h"
#include "daemon/admission.h"

namespace hvd {

class ResourcePool {
 public:
  struct Reservation {
    std::string holder;  // Messages name the job by this text.
    std::vector<int> slots;
    std::vector<std::string> gpus;
  };
  struct Availability {
    Reservation reservation;  // With a problem, this has the GPUs that are free.
    std::string problem;      // This is empty if the request fits.
    std::string fix;
    bool is_busy = false;  // The problem ends when other jobs do.
  };

  ResourcePool() = default;
  // `cpus` has those of each slot.
  ResourcePool(std::vector<Cpus> cpus, std::vector<std::string> gpus)
      : slots_(static_cast<int>(cpus.size())),
        cpus_(std::make_shared<const std::vector<Cpus>>(std::move(cpus))),
        gpus_(std::move(gpus)) {}

  // Returns what the request would get now.
  [[nodiscard]] Availability availability(const ReservationRequest& request) const;
  void reserve(uint64_t job, const Reservation& reservation) { reservations_[job] = reservation; }
  void release(uint64_t job) { reservations_.erase(job); }
  // Returns how many ranks could each get a slot and a GPU.
  [[nodiscard]] int usable_gpus() const;
  // The same for an empty pool.
  [[nodiscard]] int all_usable_gpus() const;
  // Returns the CPUs of the reservation's slots, or none if it has all of them.
  [[nodiscard]] Cpus cpu_share(const Reservation& reservation) const;
  // Returns a text such as "4 slots and 2 GPUs".
  [[nodiscard]] std::string capacity() const;
  [[nodiscard]] int slots() const { return slots_; }
  [[nodiscard]] const std::vector<std::string>& gpus() const { return gpus_; }
  [[nodiscard]] size_t jobs() const { return reservations_.size(); }
  [[nodiscard]] int free_slots() const;
  [[nodiscard]] std::vector<int> choose_slots(int count,
                                              const std::vector<std::string>& gpus) const;
  [[nodiscard]] std::vector<std::string> free_gpus() const;

 private:
  [[nodiscard]] Availability over_capacity(const std::string& problem) const;
  [[nodiscard]] Availability in_use(const std::string& problem) const;

  int slots_ = 0;
  std::shared_ptr<const std::vector<Cpus>> cpus_;  // The queue makes many copies of a pool.
  std::vector<std::string> gpus_;
  std::map<uint64_t, Reservation> reservations_;
};

// Returns a text such as "2 slots and GPUs 0,1".
std::string describe(const ResourcePool::Reservation& reservation);

}  // namespace hvd
