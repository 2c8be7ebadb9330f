#include "daemon/resource_pool.h"

#include <algorithm>

#include "common/strings.h"
#include "common/text.h"

namespace hvd {
namespace {

bool has(const std::vector<std::string>& gpus, const std::string& gpu) {
  return std::ranges::find(gpus, gpu) != gpus.end();
}

}  // namespace

ResourcePool::Availability ResourcePool::quote(const ReservationRequest& claim) const {
  std::vector<std::string> gpus = free_gpus();
  if (claim.slots > free_slots()) return too_few(claim.slots, "slot", free_slots(), slots_);
  if (claim.gpus) {
    for (const std::string& gpu : *claim.gpus) {
      if (has(gpus, gpu)) continue;
      if (has(gpus_, gpu)) return refusal(cat("GPU ", gpu, " is taken"), true);
      return refusal(cat("its agent has no GPU ", in_quotes(gpu),
                         gpus_.empty() ? "" : ", only " + join(gpus_, ",")),
                     false);
    }
    gpus = *claim.gpus;
  } else if (!gpus_.empty()) {
    const int free = static_cast<int>(gpus.size());
    if (claim.slots > free)
      return too_few(claim.slots, "GPU", free, static_cast<int>(gpus_.size()));
    gpus.resize(claim.slots);
  }
  return {.share = {.slots = claim.slots, .gpus = gpus}};
}

int ResourcePool::usable_gpus() const {
  return std::min(free_slots(), static_cast<int>(free_gpus().size()));
}

std::string ResourcePool::capacity() const {
  return cat(counted(slots_, "slot"), " and ", counted(std::ssize(gpus_), "GPU"));
}

int ResourcePool::free_slots() const {
  int free = slots_;
  for (const auto& [job, share] : shares_) free -= share.slots;
  return free;
}

std::vector<std::string> ResourcePool::free_gpus() const {
  std::vector<std::string> free = gpus_;
  for (const auto& [job, share] : shares_) {
    for (const std::string& gpu : share.gpus) std::erase(free, gpu);
  }
  return free;
}

ResourcePool::Availability ResourcePool::refusal(const std::string& shortage, bool may_pass) const {
  Availability quote{
      {.gpus = free_gpus()}, shortage, "ask for what it has, or change its --slots or --gpus"};
  if (!may_pass) return quote;
  std::vector<std::string> holders;
  for (const auto& [job, share] : shares_) {
    if (share.slots > 0) holders.push_back(cat(share.holder, " has ", describe(share)));
  }
  quote.shortage += cat(" (", some_of(holders), ')');
  quote.fix = "wait for a job to end, or ask for what is free";
  return quote;
}

ResourcePool::Availability ResourcePool::too_few(int needed, const char* noun, int free,
                                                 int all) const {
  const std::string need =
      cat("the job needs ", counted(needed, noun), " there, and its agent has ");
  if (needed > all) return refusal(cat(need, all), false);
  return refusal(cat(need, free, " of ", all, " free"), true);
}

std::string describe(const ResourcePool::Reservation& share) {
  if (share.gpus.empty()) return counted(share.slots, "slot");
  return cat(counted(share.slots, "slot"), share.gpus.size() == 1 ? " and GPU " : " and GPUs ",
             join(share.gpus, ","));
}

}  // namespace hvd
