// The wait of an elastic job for the slots that it starts with.
#pragma once

#include <string>

#include "launcher/policy/elastic/host_table.h"

namespace hvd {

class SlotWait {
 public:
  // Once the job has enough slots, it waits this long for hosts that are still connecting.
  static constexpr Seconds kMoreHostsWait{3};

  struct Result {
    bool is_over = false;
    std::string unmet_need;  // If the wait has failed: "4 slots to start".
  };

  // Until it has `expected_slots`, the job waits for connecting hosts however slow they are. A job
  // that is restarted to take in a slow host would otherwise start without it, again and again.
  SlotWait(int slots, Seconds timeout, Seconds now, int expected_slots = 0)
      : slots_(slots), expected_slots_(expected_slots), timeout_(timeout), began_(now) {}

  Result check(const HostTable& hosts, Alarm& alarm, PolicyEffects& effects);

 private:
  int slots_;
  int expected_slots_;
  Seconds timeout_;
  Seconds began_;
  Seconds enough_since_ = kNever;
  bool explained_ = false;
};

}  // namespace hvd
