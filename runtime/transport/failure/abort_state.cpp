#include "runtime/transport/failure/abort_state.h"

namespace hvd {

bool AbortState::add(const AbortNotice& notice, Time now) {
  std::optional<Received>& slot =
      notice.last_good_sequence == AbortNotice::kUnknownSequence ? unknown_ : earliest_;
  if (slot && slot->notice.last_good_sequence <= notice.last_good_sequence) return false;
  slot = Received{notice, now};
  return true;
}

AbortState::Deadline AbortState::deadline_for(uint64_t sequence, Time since) const {
  if (earliest_ && sequence > earliest_->notice.last_good_sequence)
    return {Time{}, &earliest_->notice};
  if (unknown_) return {std::max(since, unknown_->at) + kUnknownSequenceGrace, &unknown_->notice};
  if (earliest_) return {std::max(since, earliest_->at) + timeout_, &earliest_->notice};
  return {};
}

}  // namespace hvd
