#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/engine/execution/device.h"
#include "runtime/engine/name_table.h"
#include "runtime/engine/negotiation/launch_ahead.h"
#include "runtime/engine/tracer.h"

namespace hvd {

// Where a process set's threads meet: the operations in flight, and who is driving them.
//
// One thread at a time is the driver, and runs rounds and transfers. A caller that waits takes the
// role if it is free, so a blocking operation involves no other thread. Otherwise the progress
// thread takes it for as long as anything is in flight, and sleeps here when nothing is. It lets
// small operations gather for a moment, because each round takes the core from their submitter.
class SubmissionQueue {
 public:
  // `wake_progress` makes a driver that sleeps on the team look again. It is not called once the
  // desk has failed and has no driver.
  SubmissionQueue(const Tracer& tracer, std::function<void()> wake_progress)
      : tracer_(tracer), wake_progress_(std::move(wake_progress)) {}

  // ---- Any thread ----

  // When the submitter will wait for an operation.
  enum class Wait { later, next, now };

  // If the operation's name ends in "noname.", `numbered` appends its number among such names.
  // With Wait::now it takes the role if that is free, and returns whether it did.
  // Given a `launcher`, it hands the operation over at once if launch_ahead.h allows that.
  bool submit(const OperationPtr& op, bool numbered, Wait wait, DeviceBackend* launcher = nullptr);
  // Waits until no operation that is `wanted` has been launched ahead but not agreed. False at the
  // deadline.
  bool await_launches(bool (*wanted)(const Operation&), Time deadline);
  void request_launch(uint64_t context_id);
  // Has the progress thread look for work, such as a summons or a caller that never came.
  void request_progress();

  // ---- Taking the role ----

  // False if `op` left the desk or the deadline passed first.
  bool lock_progress_for(const Operation& op, Time deadline);
  // For the progress thread. False once the desk has failed.
  bool lock_progress_when_needed();
  // `unfinished` says that the driver leaves a round open; `alarm` is when it next has a duty.
  void unlock_progress(bool unfinished, Time timer);

  // ---- The driver ----

  [[nodiscard]] bool has_pending() const {
    return !collected_.empty() || has_pending_.load(std::memory_order_acquire);
  }
  [[nodiscard]] bool has_launch_requests() const {
    return has_launch_requests_.load(std::memory_order_acquire);
  }
  [[nodiscard]] bool is_empty();
  void take_pending(std::vector<OperationPtr>& operations, std::vector<uint64_t>& launch_requests);
  OperationPtr find(std::string_view name);
  [[nodiscard]] std::string some_name();
  // Takes the oldest operation that was launched ahead off the desk, now that it is agreed.
  void release_launched();
  // A GPU operation that a caller has been waiting for since before `limit`, or null.
  OperationPtr awaited_on_device(Time limit);
  // The backend has been given these agreed operations, which extends the sequence of launches.
  void note_launches(std::span<const OperationPtr> operations);
  // Frees the names, and moves the operations to `stage` or, given an error, fails them.
  void release(std::span<const OperationPtr> operations, Operation::Stage stage,
               const Error* error = nullptr);
  // Ranks that joined early have missed some numbers.
  void restart_numbering();
  // Fails everything in flight, and every later submission. `on_first_error` is called just before
  // the first operation that this costs, if there ever is one. Operations that were launched ahead
  // are left for the backend to fail, and it returns whether there are any.
  bool fail_all(const Error& error, std::function<void()> on_first_error);
  // After that, and with no driver left: from now on the desk calls nothing outside itself.
  void drop_error_callback();

 private:
  bool launch_ahead(const OperationPtr& op, DeviceBackend& launcher);
  [[nodiscard]] bool has_operations() const { return !in_flight_.empty() || !launched_.empty(); }
  void call_progress_thread(const Operation& op);
  void lock_progress();
  void collect_pending();
  void note_first_error();

  const Tracer& tracer_;
  std::function<void()> wake_progress_;
  std::atomic<bool> has_pending_{false};
  std::atomic<bool> has_launch_requests_{false};
  std::vector<OperationPtr> collected_;  // The driver's: news that it needs no lock for.

  std::mutex mutex_;
  std::condition_variable callers_;
  std::condition_variable progress_thread_;
  NameTable in_flight_;
  std::deque<OperationPtr> launched_;  // Launched ahead, and not yet agreed. Their names are free.
  LaunchPredictor predictor_;
  // This rank's operations whose place in the sequence of launches is open. A join counts as one,
  // and so does a change of process sets, for good: other sets' turns have no place in it.
  size_t unsequenced_ = 0;
  std::vector<OperationPtr> unposted_;
  size_t unposted_bytes_ = 0;  // Of those that the progress thread is to post.
  Time linger_until_ = kNever;
  std::vector<uint64_t> launch_requests_;
  std::array<uint64_t, kOpKindNames.size()> unnamed_{};
  bool progress_locked_ = false;
  bool needed_ = false;
  Time timer_ = kNever;
  std::optional<Error> failure_;
  std::function<void()> on_first_error_;
};

}  // namespace hvd
