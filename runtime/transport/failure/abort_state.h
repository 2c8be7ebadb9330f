#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "runtime/base/clock.h"

namespace hvd {

// News that a team is coming to its end.
//
// All members go through the same numbered steps: rounds of agreement and batches of data. A rank
// that has finished a step has sent all that the others need for it. So its departure dooms only
// later steps, and a rank that exits after its last operation costs the others nothing.
struct AbortNotice {
  static constexpr uint64_t kUnknownSequence = UINT64_MAX;

  uint64_t last_good_sequence = 0;
  int failed_rank = -1;  // The rank that left or died, if that is the cause.
  bool orderly = false;  // It called hvd_shutdown.
  std::string reason;
};

// Decides from the endings heard so far whether a wait can still end well.
class AbortState {
 public:
  // When nobody knows how far a dead rank got, data already on its way has this long to arrive.
  static constexpr std::chrono::milliseconds kUnknownSequenceGrace{50};

  // `patience` bounds the waits of good steps after an ending, because from then on news of a
  // further death may not get through.
  explicit AbortState(Duration timeout) : timeout_(timeout) {}

  // False if it changes nothing, so that nobody else needs to hear it.
  bool add(const AbortNotice& notice, Time now);

  struct Deadline {
    Time give_up_at = kNever;
    const AbortNotice* notice = nullptr;
  };
  // For a wait in `step` that has seen no progress since `since`.
  [[nodiscard]] Deadline deadline_for(uint64_t sequence, Time since) const;

 private:
  struct Received {
    AbortNotice notice;
    Time at;
  };

  Duration timeout_;
  std::optional<Received> earliest_;
  std::optional<Received> unknown_;
};

}  // namespace hvd
