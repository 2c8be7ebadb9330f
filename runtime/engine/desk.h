#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/engine/operation.h"
#include "runtime/engine/tracer.h"

namespace hvd {

// Where a process set's threads meet: the operations in flight, and who is driving them.
//
// One thread at a time is the driver, and runs rounds and transfers. A caller that waits takes the
// role if it is free, so a blocking operation involves no other thread. Otherwise the progress
// thread takes it for as long as anything is in flight, and sleeps here when nothing is.
class Desk {
 public:
  // `wake_driver` makes a driver that sleeps on the team look again. It is not called once the
  // desk has failed and has no driver.
  Desk(const Tracer& tracer, std::function<void()> wake_driver)
      : tracer_(tracer), wake_driver_(std::move(wake_driver)) {}

  // ---- Any thread ----

  // If the operation's name ends in "noname.", `numbered` appends its number among such names.
  void submit(const OperationPtr& op, bool numbered, bool wait_follows);
  void request_turn(uint64_t serial);
  // Has the progress thread look for work, such as a summons or a caller that never came.
  void nudge();

  // ---- Taking the role ----

  // False if `op` left the desk or the deadline passed first.
  bool take_role_for(const Operation& op, Time deadline);
  // For the progress thread. False once the desk has failed.
  bool take_role_when_needed();
  // `unfinished` says that the driver leaves a round open; `alarm` is when it next has a duty.
  void leave_role(bool unfinished, Time alarm);

  // ---- The driver ----

  [[nodiscard]] bool has_news() const { return has_news_.load(std::memory_order_acquire); }
  [[nodiscard]] bool has_turn_requests() const {
    return has_turns_.load(std::memory_order_acquire);
  }
  [[nodiscard]] bool is_empty();
  void take_news(std::vector<OperationPtr>& operations, std::vector<uint64_t>& turns);
  OperationPtr find(std::string_view name);
  [[nodiscard]] std::string some_name();
  // Frees the names, and moves the operations to `stage` or, given an error, fails them.
  void release(std::span<const OperationPtr> operations, Operation::Stage stage,
               const Error* error = nullptr);
  // Ranks that joined early have missed some numbers.
  void restart_numbering();
  // Fails everything in flight, and every later submission. `on_harm` is called just before the
  // first operation that this costs, if there ever is one.
  void fail_all(const Error& error, std::function<void()> on_harm);

 private:
  void call_driver(bool wait_follows);
  void note_harm();

  const Tracer& tracer_;
  std::function<void()> wake_driver_;
  std::atomic<bool> has_news_{false};
  std::atomic<bool> has_turns_{false};

  std::mutex mutex_;
  std::condition_variable callers_;
  std::condition_variable progress_thread_;
  std::unordered_map<std::string_view, OperationPtr> in_flight_;
  std::vector<OperationPtr> unposted_;
  std::vector<uint64_t> turns_;
  std::array<uint64_t, kOpKindNames.size()> unnamed_{};
  bool driven_ = false;
  bool needed_ = false;
  Time alarm_ = kNever;
  std::optional<Error> failure_;
  std::function<void()> on_harm_;
};

}  // namespace hvd
