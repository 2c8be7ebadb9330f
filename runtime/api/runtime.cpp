#include "runtime/api/runtime.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/log.h"
#include "runtime/engine/negotiation/stall.h"
#include "runtime/transport/tcp/crypto.h"
#include "runtime/transport/tcp/tcp_transport.h"

namespace hvd {
namespace {

constexpr const char* kShutDown = "this rank has shut the runtime down";
constexpr const char* kChange = "process_set.change";
constexpr const char* kFormed = "process_set.formed";
// How long a rank that leaves a failed job tries to deliver its last bytes.
constexpr std::chrono::milliseconds kLingerAfterFailure{200};

}  // namespace

uint64_t shared_context_id(std::string_view text) {
  uint64_t id = 0;
  derive_key(std::string(frames::kSecretBytes, 'c'), text)
      .copy(reinterpret_cast<char*>(&id), sizeof id);
  return id | uint64_t{1} << 63;
}

bool wait_for(Operation& op, const std::weak_ptr<Engine>& engine, Operation::Stage stage,
              Time deadline) {
  if (op.stage() == Operation::Stage::submitted) {
    if (op.request.on_device) op.note_waiter(Clock::now());
    const auto alive = is_point_to_point(op.request.kind) ? nullptr : engine.lock();
    if (alive) alive->help(op, deadline);
  } else if (op.launched_ahead && op.stage() < stage && stage == Operation::Stage::ended) {
    // The operation cannot end before it is agreed, and the progress thread would linger first.
    if (const auto alive = engine.lock()) alive->queue().request_progress();
  }
  return op.wait_for(stage, deadline);
}

Runtime::Runtime(Settings settings, std::unique_ptr<Bootstrap> bootstrap, CancelCheck interrupt,
                 std::function<void(const Error&)> results_lost,
                 flight_recorder::Buffer* recorder_buffer)
    : settings_(std::move(settings)),
      interrupt_(std::move(interrupt)),
      results_lost_(std::move(results_lost)),
      recorder_(recorder_buffer),
      bootstrap_(std::move(bootstrap)) {
  try {
    open();
  } catch (const Error& error) {
    const auto* peer = dynamic_cast<const PeerUnreachable*>(&error);
    const auto& hosts = assignment_.host_of_rank;
    if (dynamic_cast<const NetworkFailure*>(peer) != nullptr &&
        hosts.at(peer->rank) != hosts.at(assignment_.rank)) {
      bootstrap_->blame({peer->rank, error.what()});
    } else if (peer != nullptr) {
      cannot_reach(peer->rank);
    }
    close();
    if (assignment_.elastic && error.kind() == ErrorKind::aborted) throw GenerationLost(error);
    throw;
  } catch (...) {
    close();
    throw;
  }
}

Runtime::~Runtime() {
  close();
}

void Runtime::open() {
  // Ranks may take any time to reach init, but someone should hear who is late.
  const StallInspector stalls(settings_);
  Time due = stalls.due(Clock::now());
  assignment_ = bootstrap_->join([&] {
    interrupt_();
    if (Clock::now() < due) return;
    due = stalls.due(last_hold(settings_.hold_file, Clock::now()));
    if (Clock::now() < due) return;
    stalled(false);
    due = stalls.due(Clock::now());
  });
  acceptor_ = std::make_unique<Acceptor>(
      reactor_, Handshake(assignment_.secret, assignment_.generation, assignment_.rank));
  peer_table_ = discover_peers(assignment_, settings_, *bootstrap_, *acceptor_, interrupt_);
  auto guard = reactor_.lock();  // Another rank may dial for a message at once.
  tcp_ = std::make_unique<TcpTransport>(
      settings_, peer_table_, reactor_, *acceptor_, [this](int rank, LinkFault fault) {
        using Faults = flight_recorder::LinkFaults;
        recorder_.count_fault(peer_table_.by_rank[rank].host, fault == LinkFault::reconnection
                                                                  ? &Faults::reconnections
                                                                  : &Faults::corrupt_records);
      });
  messenger_ = std::make_shared<Messenger>(transport_context(), static_cast<EngineOwner&>(*this));
  guard.unlock();
  device_ = make_gpu_backend(
      settings_, *messenger_,
      {.failed = [this](const Error& error) { abort_job(error.what()); },
       .stuck = [this](const std::string& why) { bootstrap_->ask_to_be_killed(why); },
       .stalled = [this](bool fatal) { stalled(fatal); },
       .results_lost = results_lost_,
       .request_launch = [this](uint64_t id) { request_launch(id); }});
  bootstrap_->watch(reactor_, [this](const std::string& reason) { abort_job(reason); });

  std::vector<int> everyone(peer_table_.by_rank.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  install_set(0, 0, std::move(everyone));
  global_ = find_set(0);
  recorder_.enter(flight_recorder::Phase::running);
  if (!settings_.timeline.empty() && settings_.timeline != "DYNAMIC") {
    start_timeline(settings_.timeline, settings_.timeline_mark_cycles);
  }
}

// An operation that was launched ahead is on the stream, and the other ranks cannot tell whether
// its kernel ran or was aborted. So it is either agreed before this rank leaves, or fails the job.
void Runtime::finish_launches() {
  SubmissionQueue& queue = global_->engine->queue();
  // A program that has been given a result would have waited for the others there.
  const auto is_taken = [](const Operation& op) { return op.result_taken.load(); };
  try {
    while (!queue.await_launches(is_taken, Clock::now() + kCancelCheckInterval)) interrupt_();
  } catch (const Error& error) {
    log(LogLevel::debug, error.what());
  }
  if (!queue.await_launches([](const Operation&) { return true; }, Clock::now() + kLinger)) {
    abort_job(cat(peer_table_.describe(peer_table_.rank), " has shut down or exited before the ",
                  "other ranks submitted '", queue.some_name(), "', which it had launched"));
  }
}

void Runtime::close() {
  if (global_) finish_launches();
  std::string cause;
  bool has_failed = !global_;
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(closed_, true)) return;
    has_failed = has_failed || aborted_ || first_error_ || (departure_ && !departure_->orderly);
    if (!aborted_) aborted_ = kShutDown;
    // In the sets that the error did not reach, the leave notice may be all that others hear of it.
    if (first_error_) cause = cat("; before that, ", *first_error_);
  }
  if (device_) device_->linger();
  bootstrap_->stop_watching();
  for (const auto& engine : engines()) {
    engine->close(kShutDown, {.failed_rank = peer_table_.rank,
                              .orderly = true,
                              .reason = cat(peer_table_.describe(peer_table_.rank),
                                            " has shut down or exited", cause)});
  }
  if (messenger_) messenger_->close(kShutDown);
  // Destroy the backend outside the lock, or submitters would wait while the GPU drains.
  std::unique_lock lifetime(device_lifetime_);
  std::unique_ptr<DeviceBackend> device = std::move(device_);
  lifetime.unlock();
  device.reset();
  if (tcp_) tcp_->linger(has_failed ? kLingerAfterFailure : settings_.failure_timeout);
  timeline_.stop();
  recorder_.enter(flight_recorder::Phase::shut_down);
}

std::shared_ptr<const ProcessSet> Runtime::find_set(int id) const {
  const std::lock_guard lock(mutex_);
  const auto found = sets_.find(id);
  if (found == sets_.end()) fail(ErrorKind::invalid_argument, "there is no process set ", id);
  return found->second;
}

int Runtime::id_of_set(std::span<const int> ranks) const {
  const std::lock_guard lock(mutex_);
  for (const auto& [id, set] : sets_) {
    if (std::ranges::equal(set->ranks, ranks)) return id;
  }
  fail(ErrorKind::invalid_argument, "there is no process set of the ranks ", join(ranks));
}

std::shared_ptr<const ProcessSet> Runtime::member_set(int id) const {
  if (id == 0) return global_;
  auto set = find_set(id);
  if (!set->engine) {
    fail(ErrorKind::invalid_argument, "rank ", peer_table_.rank, " is not a member of process set ",
         id, ", which has ranks ", join(set->ranks));
  }
  return set;
}

std::vector<std::shared_ptr<Engine>> Runtime::engines() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Engine>> engines;
  for (const auto& [id, set] : sets_) {
    if (set->engine) engines.push_back(set->engine);
  }
  return engines;
}

void Runtime::submit(const ProcessSet& set, const OperationPtr& op, bool numbered, WaitHint wait) {
  std::shared_lock lifetime(device_lifetime_, std::defer_lock);
  const bool may_launch_ahead = op->request.on_device && op->ordered && !op->request.is_uneven() &&
                                set.context_id == 0 && settings_.launch_ahead;
  if (op->request.on_device) {
    lifetime.lock();
    if (!device_) fail(ErrorKind::aborted, kShutDown);
    device_->accept(*op);
    if (is_point_to_point(op->request.kind)) return device_->submit_message(op, set.ranks);
    if (may_launch_ahead) op->measure_results(set.ranks.size(), set.own_rank);
  }
  set.engine->queue().submit(op, numbered, wait, may_launch_ahead ? device_.get() : nullptr);
  if (op->launched_ahead) device_->help_to_launch(*op);
}

bool Runtime::cancel(Operation& op) {
  const std::shared_lock lifetime(device_lifetime_);
  return device_ && device_->cancel_message(op);
}

bool Runtime::check_results(Time deadline) {
  const std::shared_lock lifetime(device_lifetime_);
  if (!device_) return true;
  if (device_->check_results(Clock::now())) return true;
  global_->engine->queue().request_progress();
  return device_->check_results(deadline);
}

void Runtime::install_set(int id, uint64_t context_id, std::vector<int> ranks) {
  // All members have just heard from each other, so only a fault can make this slow. The limit
  // leaves a rank that cannot connect the time to say why.
  const Time deadline = Clock::now() + 2 * settings_.failure_timeout;
  const auto check_aborted = [this] {
    if (aborted_) fail(ErrorKind::aborted, *aborted_);
  };
  // The members of a shared set may come at any time, and other ranks may have left by then.
  const bool is_shared = id < 0;
  auto set = std::make_shared<ProcessSet>(
      ProcessSet{context_id, std::move(ranks), nullptr, peer_table_.rank, messenger_});
  const CancelCheck check_cancel = [&] {
    if (!is_shared && Clock::now() > deadline) {
      fail(ErrorKind::aborted, "other ranks did not connect to ",
           peer_table_.describe(peer_table_.rank), " within ",
           whole_seconds(2 * settings_.failure_timeout), " s");
    }
    interrupt_();
    const std::lock_guard lock(mutex_);
    check_aborted();
    if (departure_ &&
        (!is_shared || std::ranges::binary_search(set->ranks, departure_->failed_rank))) {
      fail(ErrorKind::aborted, departure_->reason);
    }
  };

  if (std::ranges::binary_search(set->ranks, peer_table_.rank)) {
    auto group =
        std::make_unique<ProcessGroup>(transport_context(), context_id, set->ranks, check_cancel);
    set->engine =
        std::make_shared<Engine>(std::move(group), reactor_, static_cast<EngineOwner&>(*this),
                                 id == 0 ? "" : cat(" (process set ", id, ")"));
  }
  const std::lock_guard lock(mutex_);
  // An abort or a close() that came meanwhile has missed this engine.
  check_aborted();
  if (set->engine) {
    my_context_ids_.insert(context_id);
    recorder_.set_membership(context_id, true);
  }
  sets_[id] = set;
}

void Runtime::agree_on_change(const ProcessSet& set, const char* name, SetChange change) {
  const auto op = std::make_shared<Operation>();
  op->request.kind = OpKind::change_sets;
  op->request.name = name;
  op->request.set_change = std::move(change);
  submit(set, op, false, WaitHint::next);
  try {
    while (
        !wait_for(*op, set.engine, Operation::Stage::ended, Clock::now() + kCancelCheckInterval)) {
      interrupt_();
    }
  } catch (const Error&) {
    // The others may still see the change through, and then the ranks' sets would differ.
    abort_job(cat(peer_table_.describe(peer_table_.rank),
                  " was interrupted while changing process sets"));
    throw;
  }
  // Do not copy the error: its text would be shared with another thread, unseen by ThreadSanitizer.
  if (const Error* error = op->error()) fail(error->kind(), error->what());
}

void Runtime::sort_and_check(std::vector<int>& ranks) const {
  std::ranges::sort(ranks);
  const auto size = static_cast<int>(peer_table_.by_rank.size());
  if (ranks.empty() || ranks.front() < 0 || ranks.back() >= size ||
      std::ranges::adjacent_find(ranks) != ranks.end()) {
    fail(ErrorKind::invalid_argument, "a process set needs distinct ranks from 0 to ", size - 1,
         ", not [", join(ranks), "]");
  }
}

std::shared_ptr<const ProcessSet> Runtime::share_set(std::vector<int> ranks) {
  sort_and_check(ranks);
  if (!std::ranges::binary_search(ranks, peer_table_.rank)) {
    fail(ErrorKind::invalid_argument, "rank ", peer_table_.rank, " is not among the ranks [",
         join(ranks), "]");
  }
  if (ranks.size() == peer_table_.by_rank.size()) return global_;
  const std::lock_guard changing(change_mutex_);
  if (const auto known = shared_sets_.find(ranks); known != shared_sets_.end()) {
    return find_set(known->second);
  }
  const int key = -1 - static_cast<int>(shared_sets_.size());
  try {
    install_set(key, shared_context_id(join(ranks)), ranks);
    // A member that left as soon as it had the set could fail those that are still connecting.
    agree_on_change(*find_set(key), kFormed, {});
  } catch (const Error& error) {
    abandon_forming(error);
  }
  shared_sets_[ranks] = key;
  return find_set(key);
}

int Runtime::add_process_set(std::vector<int> ranks) {
  sort_and_check(ranks);
  const std::lock_guard changing(change_mutex_);
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [id, set] : sets_) {
      if (set->ranks != ranks) continue;
      fail(ErrorKind::invalid_argument, "ranks [", join(ranks), "] are already process set ", id);
    }
  }
  agree_on_change(*global_, kChange, {.added_ranks = {ranks.begin(), ranks.end()}});

  if (free_ids_.empty()) free_ids_.push_back(++last_id_);
  const int id = free_ids_.front();
  free_ids_.pop_front();
  try {
    install_set(id, ++last_context_id_, std::move(ranks));
  } catch (const Error& error) {
    abandon_forming(error);
  }
  // No rank returns before all have the set. So one that leaves meanwhile has failed, and those who
  // hear of it need not wait any longer for their connections.
  agree_on_change(*global_, kFormed, {});
  return id;
}

// A member that cannot be reached may only have followed another out.
void Runtime::abandon_forming(const Error& error) {
  std::unique_lock lock(mutex_);
  const auto departure = error.kind() == ErrorKind::aborted ? departure_ : std::nullopt;
  lock.unlock();
  if (departure) blame(*departure);
  const std::string reason =
      cat("a process set could not be formed: ", departure ? departure->reason : error.what());
  abort_job(reason);
  throw Error(error.kind(), departure ? reason : error.what());
}

void Runtime::remove_process_set(int id) {
  if (id == 0) fail(ErrorKind::invalid_argument, "the global process set cannot be removed");
  const std::lock_guard changing(change_mutex_);
  const auto set = find_set(id);
  agree_on_change(*global_, kChange, {.removed_id = id});
  if (set->engine) {
    const std::string reason = cat("process set ", id, " was removed");
    // A member that closed in mid-round would never deliver a GPU batch that already has its grant.
    const auto settled = std::make_shared<Operation>();
    settled->request.name = "process_set.close";
    try {
      submit(*set, settled, false, WaitHint::next);
      wait_for(*settled, set->engine, Operation::Stage::ended, kNever);
    } catch (const Error& error) {
      log(LogLevel::debug, error.what());  // The set had ended already.
    }
    set->engine->close(reason, {.orderly = true, .reason = reason});
    recorder_.set_membership(set->context_id, false);
    const std::shared_lock lifetime(device_lifetime_);
    if (device_) device_->forget_set(set->context_id);
  }
  free_ids_.push_back(id);
  const std::lock_guard lock(mutex_);
  my_context_ids_.erase(set->context_id);
  sets_.erase(id);
}

void Runtime::start_timeline(const std::string& path, bool mark_cycles) {
  if (peer_table_.rank == 0) timeline_.start(path, mark_cycles);
}

void Runtime::launch_granted(uint64_t context_id) {
  std::unique_lock lock(mutex_);
  const bool is_member = my_context_ids_.contains(context_id);
  lock.unlock();
  // A set's last grants may come after its removal.
  if (is_member || device_->has_batches_of(context_id)) device_->grant_launch(context_id);
}

void Runtime::on_abort_notice(const AbortNotice& notice) {
  if (notice.failed_rank == peer_table_.rank && notice.cut_off_from < 0) return;
  if (notice.failed_rank < 0) return abort_job(notice.reason);
  if (notice.failed_rank != peer_table_.rank) messenger_->on_departure(notice);
  if (!notice.orderly) device_->peer_died({ErrorKind::aborted, notice.reason});
  const std::lock_guard lock(mutex_);
  if (!departure_) departure_ = notice;
}

void Runtime::blame(const AbortNotice& notice) {
  const int peer =
      notice.failed_rank == peer_table_.rank ? notice.cut_off_from : notice.failed_rank;
  if (peer < 0) return;
  bootstrap_->blame({peer, notice.cut_off_from < 0 ? "" : notice.reason});
  const std::lock_guard lock(mutex_);
  if (!first_error_) first_error_ = notice.reason;
}

// An elastic job can go on without its host, and a rank of this host is out of reach only once it
// has failed. Otherwise our own error says most.
void Runtime::cannot_reach(int rank) {
  const auto& hosts = assignment_.host_of_rank;
  if (assignment_.elastic || hosts.at(rank) == hosts.at(assignment_.rank))
    bootstrap_->blame({rank});
}

void Runtime::abort_job(const std::string& reason) {
  // Engines are freed under this lock, and close() ends the backend only after them.
  const auto guard = reactor_.lock();
  {
    const std::lock_guard lock(mutex_);
    if (aborted_) return;
    aborted_ = reason;
  }
  device_->abort({ErrorKind::aborted, reason});
  messenger_->abort(reason);
  for (const auto& engine : engines()) engine->abort(reason);
}

}  // namespace hvd
