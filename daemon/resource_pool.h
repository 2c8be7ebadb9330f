// Which job holds which of a host's slots and GPUs. It touches no socket or process.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "daemon/admission.h"

namespace hvd {

class ResourcePool {
 public:
  struct Reservation {
    std::string holder;  // For messages.
    int slots = 0;
    std::vector<std::string> gpus;
  };
  struct Availability {
    Reservation share;     // With a shortage, the GPUs that are free.
    std::string shortage;  // Empty if the claim fits.
    std::string fix;
  };

  ResourcePool(int slots, std::vector<std::string> gpus) : slots_(slots), gpus_(std::move(gpus)) {}

  // What the claim would get now.
  [[nodiscard]] Availability quote(const ReservationRequest& claim) const;
  void take(uint64_t job, Reservation share) { shares_[job] = std::move(share); }
  void release(uint64_t job) { shares_.erase(job); }
  // How many ranks could each get a slot and a GPU.
  [[nodiscard]] int usable_gpus() const;
  // "4 slots and 2 GPUs".
  [[nodiscard]] std::string capacity() const;

 private:
  [[nodiscard]] int free_slots() const;
  [[nodiscard]] std::vector<std::string> free_gpus() const;
  [[nodiscard]] Availability refusal(const std::string& shortage, bool may_pass) const;
  [[nodiscard]] Availability too_few(int needed, const char* noun, int free, int all) const;

  int slots_;
  std::vector<std::string> gpus_;
  std::map<uint64_t, Reservation> shares_;
};

// "2 slots and GPUs 0,1".
std::string describe(const ResourcePool::Reservation& share);

}  // namespace hvd
