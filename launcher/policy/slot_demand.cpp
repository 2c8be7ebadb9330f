#include "launcher/policy/slot_demand.h"

#include <algorithm>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/policy/placement.h"

namespace hvd {

SlotDemand::SlotDemand(const JobSpec& spec, std::vector<Gpus> gpus)
    : spec_(spec), gpus_(std::move(gpus)) {
  std::vector<int> counts(gpus_.size());
  std::ranges::transform(gpus_, counts.begin(), &Gpus::count);
  if (spec_.elastic.wanted()) {
    for (size_t host = 0; host < counts.size(); ++host) {
      wanted_.push_back(std::min(spec_.hosts[host].slots.value_or(std::max(counts[host], 1)),
                                 spec_.elastic.max_np.value_or(kMaxRanks)));
    }
    return;
  }
  const Placement placement = place(spec_, counts);
  for (int host = 0; host < std::ssize(counts); ++host) {
    // Any host with GPUs may be the first to have room.
    const int most = is_flexible(host) ? std::min(counts[host], placement.size()) : 0;
    wanted_.push_back(std::max(static_cast<int>(placement.ranks_on[host].size()), most));
  }
}

bool SlotDemand::is_flexible(int host) const {
  return !spec_.hosts[host].slots && !gpus_[host].are_named && gpus_[host].count > 0;
}

int SlotDemand::offered(int host, const Offer& offer) const {
  if (offer.is_ready) return wanted_[host];
  return is_flexible(host) ? std::min(offer.free_gpus, wanted_[host]) : 0;
}

std::string SlotDemand::shortage(const std::vector<Offer>& offers) const {
  if (!spec_.elastic.wanted()) return "";
  int slots = 0;
  for (size_t host = 0; host < offers.size(); ++host) {
    if (offers[host].is_usable) slots += wanted_[host];
  }
  if (slots >= spec_.np.value()) return "";
  return cat("the job needs ", counted(spec_.np.value(), "slot"),
             " to start, and the hosts that it can use have ", slots);
}

std::optional<std::map<int, int>> SlotDemand::grant(const std::vector<Offer>& offers) const {
  if (!spec_.elastic.wanted()) return grant_static(offers);
  std::map<int, int> ranks;
  int total = 0;
  for (int host = 0; host < std::ssize(offers); ++host) {
    const int count = offered(host, offers[host]);
    if (count == 0 || total >= spec_.elastic.max_np.value_or(kMaxRanks)) continue;
    total += ranks[host] = count;
  }
  return total >= spec_.np.value() ? std::optional(ranks) : std::nullopt;
}

// The job starts as soon as it would without --queue, and is placed in the same way.
std::optional<std::map<int, int>> SlotDemand::grant_static(const std::vector<Offer>& offers) const {
  std::vector<int> counts;
  int free_slots = 0;
  int all_slots = 0;
  for (int host = 0; host < std::ssize(offers); ++host) {
    counts.push_back(is_flexible(host) ? offered(host, offers[host]) : gpus_[host].count);
    free_slots += spec_.hosts[host].slots.value_or(counts.back());
    all_slots += spec_.hosts[host].slots.value_or(gpus_[host].count);
  }
  if (free_slots < std::min(all_slots, spec_.np.value_or(all_slots))) return std::nullopt;
  const Placement placement = place(spec_, counts);
  std::map<int, int> ranks;
  for (int host = 0; host < std::ssize(offers); ++host) {
    ranks[host] = static_cast<int>(placement.ranks_on[host].size());
    if (ranks[host] > offered(host, offers[host])) return std::nullopt;
  }
  return ranks;
}

}  // namespace hvd
