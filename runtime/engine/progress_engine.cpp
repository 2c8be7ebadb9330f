#include "runtime/engine/progress_engine.h"

#include <algorithm>
#include <thread>

#include "runtime/base/log.h"
#include "runtime/transport/tcp/dialer.h"

namespace hvd {

using Stage = Operation::Stage;

namespace {

// Every member concludes this from the same round, so none has to be told.
struct OrderBroken : Error {
  explicit OrderBroken(const std::string& problem)
      : Error(ErrorKind::mismatch,
              cat(problem,
                  ". The ranks had kept one order so far, so it was launched before they "
                  "agreed on it, and this error lasts until shutdown. "
                  "HVDRUN_LAUNCH_AHEAD=0 makes them agree first")) {}
};

}  // namespace

Driver::Driver(Team& team, Desk& desk, EngineHost& host, const Tracer& tracer)
    : team_(team),
      desk_(desk),
      host_(host),
      tracer_(tracer),
      board_(team),
      executor_(team),
      tuned_executor_(team, executor_),
      negotiator_(team, board_, executor_, tracer),
      stalls_(team.settings()) {}

void Driver::drive(const Operation* awaited, Time deadline) {
  team_.set_in_background(awaited == nullptr);
  try {
    drive_rounds(awaited, deadline);
  } catch (const OrderBroken& error) {
    host_.device().fail_after_confirmed(error);
    fail_operations(error, nullptr);
  } catch (const Error& error) {
    give_up(error);
  } catch (const std::exception& error) {
    give_up({ErrorKind::system, error.what()});
  }
  desk_.leave_role(owes_a_round(), next_duty());
}

bool Driver::owes_a_round() const {
  return board_.posted() || negotiator_.has_unsent() || is_summoned();
}

bool Driver::must_summon() const {
  return (sending_turns_ || desk_.has_turn_requests()) && !is_summoned();
}

void Driver::drive_rounds(const Operation* awaited, Time deadline) {
  // The progress thread shares its cores with the computation that it overlaps, so it never spins
  // for ranks that may be a whole layer behind.
  const bool spin = awaited != nullptr;
  while (awaited == nullptr || awaited->stage() == Stage::submitted) {
    team_.check_next_step();
    if (must_summon()) team_.summon(board_.round());
    const Time duty = next_duty();
    if (awaited == nullptr && !owes_a_round() && desk_.is_empty()) {
      if (duty != kNever) do_duties(Clock::now());
      return;
    }

    const bool posted = board_.posted();
    const auto ready = [&] {
      return posted ? board_.complete() || must_summon()
                    : desk_.has_news() || owes_a_round() || board_.begun();
    };
    if (!board_.wait(ready, spin, std::min(deadline, duty))) {
      const Time now = Clock::now();
      do_duties(now);
      if (now >= deadline) return;
    } else if (!posted) {
      post();
    } else if (board_.complete()) {
      conclude();
      // Others may keep this driver busy for ever, and its caller must get to see its signals.
      if (awaited != nullptr && awaited->stage() == Stage::submitted && Clock::now() >= deadline) {
        return;
      }
    }
  }
}

// A rank that has left cannot have finished a round that this one has yet to post.
void Driver::hear_departure(const std::string& reason) {
  if (someone_left_) return;
  departure_ = reason;
  someone_left_ = true;
  if (!in_round_) host_.device().end_turns({ErrorKind::aborted, departure_});
}

void Driver::post() {
  in_round_ = true;
  desk_.take_news(news_, turns_);
  for (const OperationPtr& op : news_) {
    if (op->request.kind == OpKind::join) join_device_ = op->device;
  }
  sending_turns_ = sending_turns_ || !turns_.empty();
  negotiator_.post(news_, turns_);
  posted_at_ = Clock::now();
  tracer_.round_begins();
}

void Driver::conclude() {
  Agreement& agreement = negotiator_.conclude();
  board_.next_round();
  team_.window_is_free();
  team_.finish_step();
  sending_turns_ = sending_turns_ && negotiator_.has_unsent();

  std::vector<OperationPtr>& agreed = agreement.unanimous;
  std::string broken = std::move(agreement.refusal);
  for (Match& match : agreement.matches) {
    if (match.launch_place == 0) {
      if (OperationPtr op = local_operation(match)) agreed.push_back(std::move(op));
    } else if (match.problem.empty()) {
      place_launched(match);
    } else if (broken.empty()) {
      broken = match.problem;
    }
  }
  transferring_ = true;
  for (const OperationPtr& op : agreed) {
    tracer_.agreed(op->request);
    executor_.measure_results(*op);
  }
  if (agreement.already_reduced) {
    desk_.release(agreed, Stage::ended);
  } else {
    run(agreed);
  }
  transferring_ = false;
  agreed.clear();
  if (!broken.empty()) throw OrderBroken(broken);
  for (const uint64_t serial : agreement.turns) host_.turn_granted(serial);
  in_round_ = false;
  if (someone_left_) host_.device().end_turns({ErrorKind::aborted, departure_});
}

// This rank's side of a match, or null if that cannot run.
OperationPtr Driver::local_operation(Match& match) {
  OperationPtr op;
  if (match.submitted[team_.layout().me]) {
    op = desk_.find(match.request.name);
  } else {
    op = std::make_shared<Operation>();
    op->request = match.request;
    op->buffers.resize(op->request.tensors.size());
    op->device = op->request.on_device ? join_device_ : -1;
  }
  if (!match.problem.empty()) {
    const Error error(ErrorKind::mismatch, match.problem);
    tracer_.agreed(op->request, false);
    desk_.release({&op, 1}, Stage::ended, &error);
    return nullptr;
  }
  for (size_t i = 0; i < op->request.tensors.size(); ++i) {
    op->request.tensors[i].resident = match.request.tensors[i].resident;
  }
  op->rows_by_member = std::move(match.rows_by_member);
  if (op->request.kind == OpKind::join) {
    op->last_joined_rank = team_.layout().ranks[match.last_member];
    desk_.restart_numbering();
  }
  return op;
}

// An operation that this rank launched itself stays on the desk until its place comes up.
void Driver::place_launched(Match& match) {
  OperationPtr op;
  if (!match.launched[team_.layout().me]) {
    op = local_operation(match);
    tracer_.agreed(op->request);
    executor_.measure_results(*op);
  }
  sequencer_.add_launched(match.launch_place, std::move(op));
}

void Driver::launch_in_order() {
  for (;;) {
    std::vector<OperationPtr> batch = sequencer_.take_batch(negotiator_.matcher().launch_places());
    if (batch.empty()) return;
    if (batch.front()) {
      run_on_device(std::move(batch));
    } else {
      host_.device().confirm_launch();
      desk_.release_launched();
      team_.finish_step();
    }
  }
}

void Driver::run(std::vector<OperationPtr>& agreed) {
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
      if (bytes + weight(*op) > team_.directory().fusion_threshold && !batch_.empty()) break;
      bytes += weight(*op);
      batch_.push_back(op.get());
    }
    tuned_executor_.run(batch_, bytes);
    team_.finish_step();
    desk_.release(rest.first(batch_.size()), Stage::ended);
    rest = rest.subspan(batch_.size());
  }
}

void Driver::run_on_device(std::vector<OperationPtr> operations) {
  // Off the desk first: the backend may end them at once, and their names be used again.
  desk_.release(operations, Stage::handed_to_device);
  bool needs_turn = false;
  try {
    needs_turn = host_.device().run(executor_, operations);
  } catch (const std::exception& problem) {
    const auto* error = dynamic_cast<const Error*>(&problem);
    for (const OperationPtr& op : operations) {
      op->fail_because(error != nullptr ? *error : Error(ErrorKind::system, problem.what()));
    }
    throw;
  }
  team_.finish_step();
  if (team_.serial() == 0) desk_.note_launches(operations);
  if (!needs_turn) return;
  if (team_.serial() == 0) {
    host_.turn_granted(0);
  } else if (team_.layout().me == 0) {
    host_.request_turn(team_.serial());
  }
}

void Driver::give_up(const Error& error) {
  std::function<void()> blame;
  if (const std::optional<Ending>& ending = team_.fatal_ending()) {
    if (ending->culprit >= 0) blame = [&host = host_, cause = *ending] { host.blame(cause); };
  } else {
    if (const auto* peer = dynamic_cast<const PeerUnreachable*>(&error)) {
      host_.cannot_reach(peer->rank);
    }
    // The fault is this rank's own, so nobody else knows yet.
    host_.abort_job(cat(team_.describe(team_.layout().me), " failed: ", error.what()));
  }
  fail_operations(error, std::move(blame));
}

void Driver::fail_operations(const Error& error, std::function<void()> blame) {
  if (team_.serial() == 0) host_.device().end_turns(error);
  if (desk_.fail_all(error, std::move(blame))) host_.device().fail_after_confirmed(error);
}

Time Driver::next_look_at_order() const {
  const auto missed = negotiator_.matcher().launch_missed_by(team_.layout().me);
  if (!missed || stalls_.due(missed->since) == kNever) return kNever;
  return std::max(missed->since + team_.settings().stall_warning,
                  looked_at_order_ + stalls_.summon_after());
}

// This rank's GPU operations cannot start before it has submitted one that others have launched
// ahead. Another thread might still do so, which is why it takes a stall to make this an error.
void Driver::look_at_order(Time now) {
  looked_at_order_ = now;
  const auto missed = negotiator_.matcher().launch_missed_by(team_.layout().me);
  const OperationPtr awaited = desk_.awaited_on_device(now - team_.settings().stall_warning);
  if (!missed || !awaited) return;
  negotiator_.refuse(cat("Mismatched order of operations: ", team_.describe(team_.layout().me),
                         " waits for '", awaited->request.name, "', but ",
                         team_.describe(missed->launcher), " went on with '", missed->name, "'"));
}

Time Driver::next_duty() const {
  return std::min(next_report(), next_look_at_order());
}

Time Driver::next_report() const {
  const Time report =
      team_.layout().me == 0 ? stalls_.due(negotiator_.matcher().oldest_unmatched()) : kNever;
  if (!board_.posted() || stalls_.due(posted_at_) == kNever) return report;
  return std::min(report,
                  is_summoned() ? stalls_.due(posted_at_) : posted_at_ + stalls_.summon_after());
}

void Driver::do_duties(Time now) {
  if (now >= next_look_at_order()) look_at_order(now);
  if (now < next_report()) return;
  const Matcher& matcher = negotiator_.matcher();
  if (board_.posted() && !is_summoned()) {
    team_.summon(board_.round());
  } else if (board_.posted() && now >= stalls_.due(posted_at_)) {
    report_silence(board_.awaited(), posted_at_, now);
  } else {
    publish(stalls_.report_unmatched(matcher, team_.layout().ranks, now));
  }
}

Time Driver::watch_transfer(Time since) {
  if (!transferring_) return kNever;
  const Time now = Clock::now();
  if (now >= stalls_.due(since)) report_silence(team_.laggards(), since, now);
  return stalls_.due(since);
}

void Driver::report_silence(const std::vector<int>& silent, Time since, Time now) {
  std::vector<std::string> names;
  names.reserve(silent.size());
  for (const int member : silent) names.push_back(team_.describe(member));
  const StallReport report = stalls_.report_silence(names, desk_.some_name(), since, now);
  // The first local member that is not silent speaks for the node.
  const Layout& layout = team_.layout();
  const auto silent_before_me = std::ranges::lower_bound(silent, layout.me) - silent.begin();
  if (report.fatal || silent_before_me == layout.my_place) publish(report);
}

void Driver::publish(const StallReport& report) {
  log(report.fatal ? LogLevel::error : LogLevel::warning, report.text);
  host_.stalled(report.fatal);
  if (report.fatal) {
    std::this_thread::sleep_for(kTimeToBeObserved);
    host_.abort_job(report.text);
    team_.check_next_step();
  }
}

}  // namespace hvd
