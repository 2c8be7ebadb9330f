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
struct Ending {
  static constexpr uint64_t kUnknownStep = UINT64_MAX;

  uint64_t last_good_step = 0;
  int culprit = -1;      // The rank that left or died, if that is the cause.
  bool orderly = false;  // It called hvd_shutdown.
  std::string reason;
};

// Decides from the endings heard so far whether a wait can still end well.
class Fate {
 public:
  // When nobody knows how far a dead rank got, data already on its way has this long to arrive.
  static constexpr std::chrono::milliseconds kUnknownStepGrace{50};

  // `patience` bounds the waits of good steps after an ending, because from then on news of a
  // further death may not get through.
  explicit Fate(Duration patience) : patience_(patience) {}

  // False if it changes nothing, so that nobody else needs to hear it.
  bool hear(const Ending& ending, Time now);

  struct Verdict {
    Time give_up_at = kNever;
    const Ending* ending = nullptr;
  };
  // For a wait in `step` that has seen no progress since `since`.
  [[nodiscard]] Verdict judge(uint64_t step, Time since) const;

 private:
  struct Heard {
    Ending ending;
    Time at;
  };

  Duration patience_;
  std::optional<Heard> earliest_;
  std::optional<Heard> unknown_;
};

}  // namespace hvd
