// Launching a GPU operation ahead: before the ranks have agreed on it.
//
// NCCL needs all ranks to make the same calls in the same order. The global set's sequence of
// launches is the same on all ranks, so all of them predict the same next launch from it. A rank
// may launch an operation ahead if it is that prediction, and if none of the rank's own GPU
// operations still waits for agreement. The request goes through the rounds afterwards, marked as
// launched. Two things follow:
//
// - Ranks that launch ahead at one place in the sequence launch the same calls. A rank that has
//   submitted anything else launches nothing, so their kernels wait and no wrong sum comes about.
// - An operation that is agreed in the ordinary way was submitted by every rank after all that the
//   rank launched ahead of it. So by then all ranks have heard of those launches, and can keep the
//   operation back until they have made them too.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/engine/operation.h"

namespace hvd {

// Predicts that the next launch is the one that followed the last time. It is pure, and bounded.
class LaunchPredictor {
 public:
  // Returns whether this is the prediction, and has been predicted rightly often enough to rely on.
  [[nodiscard]] bool expects(const Request& request) const;
  // Appends to the sequence.
  void record(const Request& request);

 private:
  struct Seen {
    uint64_t last_position = 0;
    int right_predictions = 0;
  };
  using Known = std::unordered_map<std::string, Seen>;

  [[nodiscard]] std::string key_of(const Request& request) const;
  [[nodiscard]] const Known::value_type* prediction() const;

  Known known_;
  std::deque<Known::value_type*> recent_;
  uint64_t length_ = 0;     // Of the whole sequence.
  uint64_t predicted_ = 0;  // The position of the earlier launch that the next should repeat.
  std::array<int64_t, kOpKindNames.size()> last_number_{};  // Of each kind's unnamed operations.
};

// Puts agreed GPU operations in the order in which all ranks launch them. It is pure.
class LaunchSequencer {
 public:
  // Adds an operation that some rank launched ahead, with its index among those, counted from 1.
  // `op` is null if this rank did, and so has nothing left to launch.
  void add_launched(uint64_t index, OperationPtr op) { launched_[index] = std::move(op); }
  void add(OperationPtr op) { held_.push_back(std::move(op)); }

  // Returns the next batch, or none. `count` is how many launches ahead all ranks have heard of.
  // Each of those is a batch of its own.
  std::vector<OperationPtr> take_batch(uint64_t count);

 private:
  std::map<uint64_t, OperationPtr> launched_;
  uint64_t taken_ = 0;
  std::vector<OperationPtr> held_;
};

}  // namespace hvd
