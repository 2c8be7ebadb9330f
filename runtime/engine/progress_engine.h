#pragma once

#include "runtime/engine/engine.h"
#include "runtime/engine/execution/tuned_executor.h"
#include "runtime/engine/negotiation/negotiator.h"
#include "runtime/engine/negotiation/stall.h"

namespace hvd {

// What the thread that has the driver's role does: rounds of agreement, and the transfers that they
// settle.
//
// Rounds are lazy. A rank takes part when it has news, or when it has operations in flight and
// another has begun. An idle rank is left alone, since nothing could be agreed without it anyway.
// Only a summons disturbs it: for a turn on the GPU, or to find out who is holding things up.
class Driver {
 public:
  Driver(Team& team, Desk& desk, EngineHost& host, const Tracer& tracer);

  // Takes over the role that the caller holds, and leaves it. Drives until `awaited` has left the
  // desk or the deadline passes; with no operation, until there is nothing to do.
  void drive(const Operation* awaited, Time deadline);

  // Reports a transfer that has been stuck since `since`. Returns when to call again.
  Time watch_transfer(Time since);
  // For the global set, under the reactor's lock: another rank has shut down. Its GPU waits for
  // ours to finish, so the device hears of it without waiting for this rank's next operation.
  void hear_departure(const std::string& reason);

 private:
  void drive_rounds(const Operation* awaited, Time deadline);
  [[nodiscard]] bool is_summoned() const { return team_.summoned_round() >= board_.round(); }
  [[nodiscard]] bool owes_a_round() const;
  [[nodiscard]] bool must_summon() const;
  void post();
  void conclude();
  OperationPtr local_operation(Match& match);
  void run(std::vector<OperationPtr>& agreed);
  void place_launched(Match& match);
  void launch_in_order();
  void run_on_device(std::vector<OperationPtr> operations);
  void give_up(const Error& error);
  void fail_operations(const Error& error, std::function<void()> blame);

  [[nodiscard]] Time next_duty() const;
  [[nodiscard]] Time next_report() const;
  void do_duties(Time now);
  [[nodiscard]] Time next_look_at_order() const;
  void look_at_order(Time now);
  void report_silence(const std::vector<int>& silent, Time since, Time now);
  void publish(const StallReport& report);

  Team& team_;
  Desk& desk_;
  EngineHost& host_;
  const Tracer& tracer_;
  Board board_;
  HostExecutor executor_;
  TunedExecutor tuned_executor_;
  Negotiator negotiator_;
  StallInspector stalls_;
  LaunchSequencer sequencer_;

  Time posted_at_{};
  Time looked_at_order_{};
  bool sending_turns_ = false;
  bool transferring_ = false;
  int join_device_ = -1;
  std::atomic<bool> in_round_ = false;  // From posting it until its turns have been granted.
  std::atomic<bool> someone_left_ = false;
  std::string departure_;  // Written once, before someone_left_.
  // Kept for their capacity.
  std::vector<OperationPtr> news_;
  std::vector<uint64_t> turns_;
  std::vector<Operation*> batch_;
};

}  // namespace hvd
