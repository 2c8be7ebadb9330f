#include "runtime/transport/failure/abort_state.h"

namespace hvd {

bool Fate::hear(const Ending& ending, Time now) {
  std::optional<Heard>& slot = ending.last_good_step == Ending::kUnknownStep ? unknown_ : earliest_;
  if (slot && slot->ending.last_good_step <= ending.last_good_step) return false;
  slot = Heard{ending, now};
  return true;
}

Fate::Verdict Fate::judge(uint64_t step, Time since) const {
  if (earliest_ && step > earliest_->ending.last_good_step) return {Time{}, &earliest_->ending};
  if (unknown_) return {std::max(since, unknown_->at) + kUnknownStepGrace, &unknown_->ending};
  if (earliest_) return {std::max(since, earliest_->at) + patience_, &earliest_->ending};
  return {};
}

}  // namespace hvd
