#include "runtime/engine/progress_engine.h"

#include <algorithm>
#include <thread>

#include "runtime/base/log.h"

namespace hvd {

using Stage = Operation::Stage;

namespace {

// Every member concludes this from the same round, so none has to be told.
struct OrderMismatch : Error {
  explicit OrderMismatch(const std::string& problem)
      : Error(ErrorKind::mismatch,
              cat(problem,
                  ". The ranks had kept one order so far, so it was launched before they "
                  "agreed on it, and this error lasts until shutdown. "
                  "HVDRUN_LAUNCH_AHEAD=0 makes them agree first")) {}
};

}  // namespace

void ProgressEngine::run(const Operation* awaited, Time deadline) {
  group_.peers().remote.set_spinning(awaited != nullptr);
  try {
    run_rounds(awaited, deadline);
  } catch (const OrderMismatch& error) {
    owner_.device().fail_after_confirmed(error);
    fail_operations(error, nullptr);
  } catch (const Error& error) {
    give_up(error);
  } catch (const std::exception& error) {
    give_up({ErrorKind::system, error.what()});
  }
  queue_.unlock_progress(owes_a_round(), next_timer());
}

bool ProgressEngine::run_alone(const OperationPtr& op) {
  in_round_.store(true, std::memory_order_relaxed);  // Publishing the message orders this.
  const bool is_posted = !failures_.has_notice() && !owes_a_round() && !tracer_.has_timeline() &&
                         group_.layout().nodes() == 1 && negotiator_.matcher().is_empty() &&
                         negotiator_.publish_alone(*op);
  const auto is_complete = [this] { return control_.complete(); };
  // Any lock or fence would wait for this rank's store, and only then fetch the others' messages.
  const bool is_prompt = is_posted && group_.peers().local.look_briefly(is_complete);
  if (is_posted) control_.wake_others();
  const bool is_reduced = is_prompt && negotiator_.reduce_alone(*op);
  is_reduced ? tracer_.ended_at_once(*op) : tracer_.submitted(*op);
  if (!is_posted) {
    queue_.admit_alone(op, false);
    return false;
  }
  if (is_reduced ||
      (group_.peers().local.spin_until(is_complete) && negotiator_.reduce_alone(*op))) {
    advance_round();
    tracer_.dequeued(*op);
    leave_round();
    op->advance(Stage::ended);
    queue_.finish_alone();
    return true;
  }
  posted_at_ = Clock::now();
  negotiator_.adopt(op);
  queue_.admit_alone(op, true);
  return false;
}

void ProgressEngine::advance_round() {
  control_.next_round();
  group_.peers().local.release_staging();
  group_.advance_sequence();
}

void ProgressEngine::run_rounds(const Operation* awaited, Time deadline) {
  // The progress thread shares its cores with the computation that it overlaps, so it never spins
  // for ranks that may be a whole layer behind.
  const bool spin = awaited != nullptr;
  while (awaited == nullptr || awaited->stage() == Stage::submitted) {
    // A rank that has concluded this round may have aborted the job for a mismatch in it, which is
    // the error that this rank must give too.
    if (failures_.has_notice() && !(control_.posted() && control_.complete())) {
      failures_.throw_if_aborted();
    }
    if (must_send_wake_up()) failures_.send_wake_up(control_.round());
    const Time timer = next_timer();
    if (awaited == nullptr && !owes_a_round() && queue_.is_empty()) {
      if (timer != kNever) run_timers(Clock::now());
      return;
    }

    const bool posted = control_.posted();
    const auto ready = [&] {
      return posted ? control_.complete() || must_send_wake_up()
                    : queue_.has_pending() || owes_a_round() || control_.has_begun();
    };
    if (!control_.wait(ready, spin, std::min(deadline, timer))) {
      const Time now = Clock::now();
      run_timers(now);
      if (now >= deadline) return;
    } else if (!posted) {
      post();
    } else if (control_.complete()) {
      conclude();
      // Other ranks may keep this loop busy for ever, and its caller must get to see its signals.
      if (awaited != nullptr && awaited->stage() == Stage::submitted && Clock::now() >= deadline) {
        return;
      }
    }
  }
}

// A rank that has left cannot have finished a round that this one has yet to post.
void ProgressEngine::on_peer_shutdown(const std::string& reason) {
  if (someone_left_) return;
  departure_ = reason;
  someone_left_ = true;
  if (!in_round_) owner_.device().end_grants({ErrorKind::aborted, departure_});
}

void ProgressEngine::post() {
  in_round_ = true;
  queue_.take_pending(pending_, launch_requests_);
  for (const OperationPtr& op : pending_) {
    if (op->request.kind == OpKind::join) join_device_ = op->device;
  }
  sending_launch_requests_ = sending_launch_requests_ || !launch_requests_.empty();
  negotiator_.post(pending_, launch_requests_);
  posted_at_ = Clock::now();
  tracer_.round_begins();
}

void ProgressEngine::conclude() {
  RoundResult& result = negotiator_.conclude();
  advance_round();
  sending_launch_requests_ = sending_launch_requests_ && negotiator_.has_unsent();
  if (const Matcher& matcher = negotiator_.matcher(); matcher.joined_count() != joined_count_) {
    joined_count_ = matcher.joined_count();
    owner_.on_join(matcher.joined());
  }

  std::vector<OperationPtr>& agreed = result.unanimous;
  std::string& mismatch = result.order_mismatch;
  for (Match& match : result.matches) {
    if (match.launch_index == 0) {
      if (OperationPtr op = local_operation(match)) agreed.push_back(std::move(op));
    } else if (match.problem.empty()) {
      sequence_launched(match);
    } else if (mismatch.empty()) {
      mismatch = match.problem;
    }
  }
  transferring_ = true;
  for (const OperationPtr& op : agreed) {
    tracer_.agreed(op->request);
    executor_.measure_results(*op);
  }
  if (result.already_reduced) {
    queue_.release(agreed, Stage::ended);
  } else {
    execute(agreed);
  }
  transferring_ = false;
  agreed.clear();
  if (!mismatch.empty()) throw OrderMismatch(mismatch);
  for (const uint64_t context_id : result.launch_requests) owner_.launch_granted(context_id);
  leave_round();
}

void ProgressEngine::leave_round() {
  in_round_ = false;
  if (someone_left_) owner_.device().end_grants({ErrorKind::aborted, departure_});
}

// Returns this rank's side of a match, or null if that cannot run.
OperationPtr ProgressEngine::local_operation(Match& match) {
  OperationPtr op;
  if (match.submitted[me_]) {
    op = queue_.find(match.request.name);
  } else {
    op = std::make_shared<Operation>();
    op->request = match.request;
    op->buffers.resize(op->request.tensors.size());
    op->device = op->request.on_device ? join_device_ : -1;
  }
  if (!match.problem.empty()) {
    const Error error(ErrorKind::mismatch, match.problem);
    tracer_.agreed(op->request, false);
    queue_.release({&op, 1}, Stage::ended, &error);
    return nullptr;
  }
  for (size_t i = 0; i < op->request.tensors.size(); ++i) {
    op->request.tensors[i].is_shared = match.request.tensors[i].is_shared;
  }
  op->rows_by_member = std::move(match.rows_by_member);
  if (op->request.kind == OpKind::join) {
    op->last_joined_rank = group_.layout().ranks[match.last_group_rank];
    queue_.restart_numbering();
  }
  return op;
}

// An operation that this rank launched itself stays in the queue until its index comes up.
void ProgressEngine::sequence_launched(Match& match) {
  OperationPtr op;
  if (!match.launched[me_]) {
    op = local_operation(match);
    tracer_.agreed(op->request);
    executor_.measure_results(*op);
  }
  sequencer_.add_launched(match.launch_index, std::move(op));
}

void ProgressEngine::launch_in_order() {
  for (;;) {
    std::vector<OperationPtr> batch = sequencer_.take_batch(negotiator_.matcher().launches_ahead());
    if (batch.empty()) return;
    if (batch.front()) {
      run_on_device(std::move(batch));
    } else {
      owner_.device().confirm_launch();
      queue_.release_launched();
      group_.advance_sequence();
    }
  }
}

void ProgressEngine::execute(std::vector<OperationPtr>& agreed) {
  const auto on_host = [](const OperationPtr& op) { return !op->request.on_device; };
  if (!std::ranges::all_of(agreed, on_host)) {
    const auto rest = std::ranges::stable_partition(agreed, on_host);
    for (OperationPtr& op : rest) sequencer_.add(std::move(op));
    agreed.erase(rest.begin(), rest.end());
  }
  launch_in_order();

  // Batches must be cut alike on all members, so an operation's size is what they all agree on.
  const auto weight = [&](const Operation& op) {
    return op.request.is_uneven() ? size_t{1} : std::max<size_t>(op.request.bytes(), 1);
  };
  for (std::span<const OperationPtr> rest = agreed; !rest.empty();) {
    batch_.clear();
    size_t bytes = 0;
    for (const OperationPtr& op : rest) {
      if (bytes + weight(*op) > group_.peers().table.fusion_threshold && !batch_.empty()) break;
      bytes += weight(*op);
      batch_.push_back(op.get());
    }
    tuned_executor_.run(batch_, bytes);
    group_.advance_sequence();
    queue_.release(rest.first(batch_.size()), Stage::ended);
    rest = rest.subspan(batch_.size());
  }
}

void ProgressEngine::run_on_device(std::vector<OperationPtr> operations) {
  // Dequeue the operations first: the backend may end them at once, and their names be used again.
  queue_.release(operations, Stage::handed_to_device);
  bool needs_grant = false;
  try {
    needs_grant = owner_.device().run(executor_, operations);
  } catch (const std::exception& problem) {
    const auto* error = dynamic_cast<const Error*>(&problem);
    for (const OperationPtr& op : operations) {
      op->fail_because(error != nullptr ? *error : Error(ErrorKind::system, problem.what()));
    }
    throw;
  }
  group_.advance_sequence();
  if (group_.context_id() == 0) queue_.note_launches(operations);
  if (!needs_grant) return;
  if (group_.context_id() == 0) {
    owner_.launch_granted(0);
  } else if (me_ == 0) {
    owner_.request_launch(group_.context_id());
  }
}

void ProgressEngine::give_up(const Error& error) {
  std::function<void()> blame;
  if (const std::optional<AbortNotice>& notice = failures_.fatal_notice()) {
    if (notice->failed_rank >= 0)
      blame = [&owner = owner_, cause = *notice] { owner.blame(cause); };
  } else {
    if (const auto* peer = dynamic_cast<const PeerUnreachable*>(&error)) {
      owner_.cannot_reach(peer->rank);
    }
    // The fault is this rank's own, so nobody else knows yet.
    owner_.abort_job(cat(group_.describe(me_), " failed: ", error.what()));
  }
  fail_operations(error, std::move(blame));
}

void ProgressEngine::fail_operations(const Error& error, std::function<void()> blame) {
  if (group_.context_id() == 0) owner_.device().end_grants(error);
  if (queue_.fail_all(error, std::move(blame))) owner_.device().fail_after_confirmed(error);
}

Time ProgressEngine::next_order_check() const {
  const auto missed = negotiator_.matcher().launch_missed_by(me_);
  if (!missed || stalls_.due(missed->since) == kNever) return kNever;
  return std::max(missed->since + group_.settings().stall_warning,
                  checked_order_at_ + stalls_.wake_up_after());
}

// This rank's GPU operations cannot start before it has submitted one that others have launched
// ahead. Another thread might still do so, which is why it takes a stall to make this an error.
void ProgressEngine::check_order(Time now) {
  checked_order_at_ = now;
  const auto missed = negotiator_.matcher().launch_missed_by(me_);
  const OperationPtr awaited = queue_.awaited_on_device(now - group_.settings().stall_warning);
  if (!missed || !awaited) return;
  if (now < last_hold(group_.settings().hold_file, now) + group_.settings().stall_warning) return;
  negotiator_.report_order_mismatch(cat("Mismatched order of operations: ", group_.describe(me_),
                                        " waits for '", awaited->request.name, "', but ",
                                        group_.describe(missed->launcher), " went on with '",
                                        missed->name, "'"));
}

Time ProgressEngine::next_timer() const {
  // This is on the path of every small operation, which leaves nothing unmatched.
  if (negotiator_.matcher().is_empty()) return next_round_timer();
  return std::min(next_report(), next_order_check());
}

Time ProgressEngine::next_round_timer() const {
  if (!control_.posted() || stalls_.due(posted_at_) == kNever) return kNever;
  return has_wake_up() ? stalls_.due(posted_at_) : posted_at_ + stalls_.wake_up_after();
}

Time ProgressEngine::next_report() const {
  const Time unmatched = me_ == 0 ? negotiator_.matcher().oldest_unmatched() : kNever;
  return std::min(stalls_.due(unmatched), next_round_timer());
}

void ProgressEngine::run_timers(Time now) {
  if (now >= next_order_check()) check_order(now);
  if (now < next_report()) return;
  stalls_.note_hold(last_hold(group_.settings().hold_file, now));
  if (now < next_report()) return;
  const Matcher& matcher = negotiator_.matcher();
  if (control_.posted() && !has_wake_up()) {
    failures_.send_wake_up(control_.round());
  } else if (control_.posted() && now >= stalls_.due(posted_at_)) {
    report_silence(control_.awaited(), posted_at_, now);
  } else {
    publish(stalls_.report_unmatched(matcher, group_.layout().ranks, now));
  }
}

Time ProgressEngine::watch_transfer(Time since) {
  if (!transferring_) return kNever;
  const Time now = Clock::now();
  if (now >= stalls_.due(since)) stalls_.note_hold(last_hold(group_.settings().hold_file, now));
  if (now >= stalls_.due(since)) report_silence(group_.peers().local.stragglers(), since, now);
  return stalls_.due(since);
}

void ProgressEngine::report_silence(const std::vector<int>& silent, Time since, Time now) {
  std::vector<std::string> names;
  names.reserve(silent.size());
  for (const int group_rank : silent) names.push_back(group_.describe(group_rank));
  const StallReport report = stalls_.report_silence(names, queue_.some_name(), since, now);
  // The first local member that is not silent speaks for the node.
  const auto silent_before_me = std::ranges::lower_bound(silent, me_) - silent.begin();
  if (report.fatal || silent_before_me == group_.layout().local_index) publish(report);
}

void ProgressEngine::publish(const StallReport& report) {
  log(report.fatal ? LogLevel::error : LogLevel::warning, report.text);
  owner_.stalled(report.fatal);
  if (report.fatal) {
    std::this_thread::sleep_for(kTimeToBeObserved);
    owner_.abort_job(report.text);
    failures_.throw_if_aborted();
  }
}

}  // namespace hvd
