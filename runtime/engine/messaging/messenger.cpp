#include "runtime/engine/messaging/messenger.h"

#include <algorithm>

#include "runtime/base/log.h"
#include "runtime/base/thread.h"

namespace hvd {
namespace {

using Stage = Operation::Stage;

// The thread calls its links this often in each failure timeout, for their own timers.
constexpr int kChecksPerTimeout = 6;

}  // namespace

Messenger::Messenger(const TransportContext& context, EngineOwner& owner)
    : table_(context.peer_table),
      failure_timeout_(context.settings.failure_timeout),
      hold_file_(context.settings.hold_file),
      rank_(table_.rank),
      is_oversubscribed_(table_.oversubscribed),
      owner_(owner),
      matcher_(table_),
      stalls_(context.settings) {
  const auto on_link = [this](int rank, LinkPtr link) {
    tell([&](News& news) { news.links.emplace_back(rank, std::move(link)); });
  };
  links_.emplace(context, MessageLinks::Hooks{on_link, [this] { event_.signal(); }});
}

void Messenger::tell(const std::function<void(News&)>& add) {
  const std::lock_guard lock(news_mutex_);
  add(news_);
  has_news_.store(true, std::memory_order_release);
  event_.signal();
}

void Messenger::on_departure(const AbortNotice& notice) {
  tell([&](News& news) { news.departures.push_back(notice); });
}

void Messenger::on_join(const std::vector<bool>& joined) {
  tell([&](News& news) { news.joined = joined; });
}

void Messenger::abort(const std::string& reason) {
  tell(
      [&](News& news) { news.failure = news.failure.value_or(Error(ErrorKind::aborted, reason)); });
}

void Messenger::close(const std::string& reason) {
  abort(reason);
  const std::lock_guard dialling(dial_mutex_);
  links_.reset();
  std::vector<LinkPtr> links;  // Their ends take the reactor's lock.
  std::unique_lock lock(mutex_);
  progress();
  links.reserve(streams_.size());
  for (auto& [rank, stream] : streams_) links.push_back(stream.take_link());
  std::thread thread = std::move(thread_);
  event_.signal();
  lock.unlock();
  if (thread.joinable()) thread.join();
  links.clear();
  // A thread's cached set may keep this object into a forked child, where the number is another's.
  const std::scoped_lock all(mutex_, news_mutex_);
  event_ = EventFd(Descriptor());
}

void Messenger::submit(const OperationPtr& op, const std::vector<int>& members, WaitHint hint) {
  const int peer = op->envelope.peer;
  std::unique_lock lock(mutex_);
  for (const int rank : peer < 0 ? std::span(members) : std::span(&peer, 1)) {
    if (rank >= rank_ || stream_of(rank).has_link()) continue;
    lock.unlock();
    connect(rank, *op);
    lock.lock();
  }
  take_news();
  if (failure_) throw op->failure_from(*failure_);
  if (op->request.kind == OpKind::receive) {
    matcher_.add({op, peer < 0 ? members : std::vector<int>()});
  } else if (peer == rank_) {
    send_to_self(*op);
  } else if (const auto loss = losses_.find(peer); loss != losses_.end()) {
    op->fail_because(blame(loss->second));  // Its link might take the bytes without a complaint.
  } else {
    stream_of(peer).add_send(op);
  }
  progress();
  // progress() may have taken a wake-up that the thread needs for another operation.
  const bool wait_follows = hint != WaitHint::later && op->stage() != Stage::ended;
  if (!wait_follows && !is_idle()) call_thread();
}

void Messenger::connect(int rank, const Operation& op) {
  const auto is_needed = [&] {
    const std::lock_guard lock(mutex_);
    take_news();
    if (failure_) throw op.failure_from(*failure_);
    return !stream_of(rank).has_link() && !losses_.contains(rank);
  };
  const std::lock_guard dialling(dial_mutex_);
  try {
    if (!is_needed()) return;
    LinkPtr link = links_.value().dial(rank, [&] {
      if (!is_needed()) throw PeerUnreachable(rank, "it is gone");
    });
    const std::lock_guard lock(mutex_);
    stream_of(rank).set_link(std::move(link));
  } catch (const PeerUnreachable& error) {
    const bool is_network = dynamic_cast<const NetworkFailure*>(&error) != nullptr;
    const std::lock_guard lock(mutex_);
    take_news();
    losses_.try_emplace(rank, AbortNotice{.failed_rank = rank,
                                          .reason = error.what(),
                                          .cut_off_from = is_network ? rank_ : -1});
  }
}

void Messenger::send_to_self(Operation& op) {
  const MessageHeader header = MessageHeader::of(op);
  auto data = std::make_unique_for_overwrite<std::byte[]>(header.bytes);
  std::copy_n(static_cast<const std::byte*>(op.buffers[0].input), header.bytes, data.get());
  matcher_.add(EarlyMessage{rank_, header, std::move(data)});
  op.advance(Stage::ended);
  progressed_.notify_all();
}

bool Messenger::wait(Operation& op, Time deadline) {
  std::unique_lock lock(mutex_);
  ++movers_;
  Time limit{};
  for (int looks = 1; op.stage() != Stage::ended; ++looks) {
    if (progress()) limit = {};
    if (op.stage() == Stage::ended || (!is_oversubscribed_ && looks % kLooksPerYield != 0))
      continue;
    const Time now = Clock::now();
    if (limit == Time{}) limit = now + kSpinTime;
    if (now >= std::min(limit, deadline)) break;
    lock.unlock();
    ::sched_yield();
    lock.lock();
  }
  --movers_;
  if (op.stage() != Stage::ended) op.note_waiter(Clock::now());
  if (!is_idle()) call_thread();
  ++sleepers_;
  wait_until(progressed_, lock, deadline, [&] { return op.stage() == Stage::ended; });
  --sleepers_;
  return op.stage() == Stage::ended;
}

void Messenger::request_progress() {
  const std::lock_guard lock(mutex_);
  progress();
  if (!is_idle()) call_thread();
}

bool Messenger::cancel(Operation& op) {
  const std::lock_guard lock(mutex_);
  const auto is_it = [&](const MessageMatcher::Receive& each) { return each.op.get() == &op; };
  const bool was_waiting = op.request.kind == OpKind::receive
                               ? std::erase_if(matcher_.receives(), is_it) > 0
                               : stream_of(op.envelope.peer).remove_send(op);
  if (was_waiting) op.fail_because({ErrorKind::interrupted, "it was cancelled"});
  progressed_.notify_all();
  return was_waiting;
}

void Messenger::call_thread() {
  if (failure_) return;
  if (!thread_.joinable()) thread_ = start_thread("hvd-messages", [this] { serve(); });
  event_.signal();
}

void Messenger::serve() {
  std::unique_lock lock(mutex_);
  while (!failure_) {
    event_.clear();
    // A caller that moves bytes calls the thread again when it stops.
    const bool is_in_charge = movers_ == 0;
    if (is_in_charge && progress()) {
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
      continue;
    }
    PollSet awaited{{event_.get(), POLLIN, 0}};
    Time limit = kNever;
    if (is_in_charge && !is_idle()) {
      for (auto& [rank, stream] : streams_) stream.add_awaited(awaited);
      limit = std::min(check_for_stall(lock), Clock::now() + failure_timeout_ / kChecksPerTimeout);
      limit = std::min(check_for_join(lock), limit);
    }
    if (failure_) return;
    lock.unlock();
    ::poll(awaited.data(), awaited.size(), poll_timeout(limit));
    lock.lock();
  }
}

bool Messenger::progress() {
  take_news();
  bool has_moved = false;
  bool has_loss = failure_ || !losses_.empty();
  try {
    for (auto& [rank, stream] : streams_) {
      has_moved = (!failure_ && stream.progress()) || has_moved;
      has_loss = has_loss || stream.send_error() != 0 || stream.receive_error() != 0;
    }
  } catch (const std::exception& error) {
    failure_ = Error(ErrorKind::system, error.what());
    has_loss = true;
  }
  if (has_loss) fail_hopeless();
  if (has_moved) quiet_since_ = kNever;
  if (sleepers_ > 0 && (has_moved || has_loss)) progressed_.notify_all();
  return has_moved;
}

void Messenger::take_news() {
  if (!has_news_.load(std::memory_order_acquire)) return;
  const std::lock_guard lock(news_mutex_);
  has_news_.store(false, std::memory_order_relaxed);
  for (auto& [rank, link] : std::exchange(news_.links, {}))
    stream_of(rank).set_link(std::move(link));
  for (const AbortNotice& notice : std::exchange(news_.departures, {})) {
    losses_.insert_or_assign(notice.failed_rank, notice);
  }
  if (news_.joined) {
    joined_ = *std::exchange(news_.joined, {});
    quiet_since_ = kNever;
  }
  if (!failure_) failure_ = news_.failure;
}

// What a rank has sent before it ended is still to be received, so its link has the last word.
const AbortNotice* Messenger::loss_of(int rank, int link_error) {
  const auto known = losses_.find(rank);
  if (link_error == 0 && stream_of(rank).has_link()) return nullptr;
  if (known != losses_.end()) return &known->second;
  if (link_error == 0) return nullptr;
  AbortNotice loss{
      .failed_rank = rank, .orderly = true, .reason = table_.describe(rank) + " has died or left"};
  if (link_error != IoResult::kClosed && link_error != ECONNRESET) {
    loss.orderly = false;
    loss.reason = table_.describe_network_failure(rank, link_error == ECONNREFUSED);
    loss.cut_off_from = rank_;
  }
  return &losses_.emplace(rank, std::move(loss)).first->second;
}

Error Messenger::blame(const AbortNotice& loss) {
  owner_.blame(loss);
  return {ErrorKind::aborted, loss.reason};
}

void Messenger::fail_hopeless() {
  for (auto& [rank, stream] : streams_) {
    if (failure_) {
      stream.fail_sends(*failure_);
      stream.fail_receive(*failure_);
    } else if (!stream.is_idle()) {
      const AbortNotice* loss = stream.has_sends() ? loss_of(rank, stream.send_error()) : nullptr;
      if (loss != nullptr) stream.fail_sends(blame(*loss));
      loss = stream.is_idle() ? nullptr : loss_of(rank, stream.receive_error());
      if (loss != nullptr && !stream.has_sends()) stream.fail_receive(blame(*loss));
    }
  }
  std::erase_if(matcher_.receives(), [this](const MessageMatcher::Receive& receive) {
    if (failure_) {
      receive.op->fail_because(*failure_);
      return true;
    }
    // A receive from any rank goes on while one is left, unless another has failed.
    const int peer = receive.op->envelope.peer;
    const AbortNotice* cause = nullptr;
    bool has_source = false;
    for (const int rank : peer < 0 ? std::span(receive.sources) : std::span(&peer, 1)) {
      if (rank == rank_) continue;
      const AbortNotice* loss = loss_of(rank, stream_of(rank).receive_error());
      has_source = has_source || loss == nullptr;
      if (loss != nullptr && (cause == nullptr || cause->orderly)) cause = loss;
    }
    if (cause == nullptr || (has_source && cause->orderly)) return false;
    receive.op->fail_because(blame(*cause));
    return true;
  });
}

bool Messenger::is_idle() {
  const auto is_stream_idle = [](const auto& entry) { return entry.second.is_idle(); };
  return matcher_.receives().empty() && std::ranges::all_of(streams_, is_stream_idle);
}

std::vector<OperationPtr> Messenger::operations() {
  std::vector<OperationPtr> all;
  for (const MessageMatcher::Receive& receive : matcher_.receives()) all.push_back(receive.op);
  for (const auto& [rank, stream] : streams_) {
    std::ranges::move(stream.operations(), std::back_inserter(all));
  }
  return all;
}

// A rank in join() submits nothing until this one has joined too. What it submitted before may
// still be on its way, but a link that is silent for the failure timeout has failed.
Time Messenger::check_for_join(std::unique_lock<std::mutex>& lock) {
  if (joined_.empty() || joined_[rank_]) return kNever;
  quiet_since_ = std::min(quiet_since_, Clock::now());
  const auto is_silent = [this](int rank) { return rank == rank_ || joined_[rank]; };
  Time due = kNever;
  for (const OperationPtr& op : operations()) {
    const auto& receives = matcher_.receives();
    const auto receive = std::ranges::find(receives, op, &MessageMatcher::Receive::op);
    const std::span<const int> peers = op->envelope.peer < 0
                                           ? std::span(receive->sources)
                                           : std::span<const int>(&op->envelope.peer, 1);
    const auto joiner = std::ranges::find_if(peers, [this](int rank) { return joined_[rank]; });
    if (op->awaited_since() == kNever || joiner == peers.end() ||
        !std::ranges::all_of(peers, is_silent)) {
      continue;
    }
    due = std::min(due, std::max(quiet_since_, op->awaited_since()) + failure_timeout_);
    if (Clock::now() < due) continue;
    const std::string reason = cat(table_.describe(rank_), " waits for '", op->request.name,
                                   "', but ", table_.describe(*joiner),
                                   " has called join(), during which only allreduce is supported");
    lock.unlock();
    owner_.abort_job(reason);
    lock.lock();
    break;
  }
  return due;
}

// A receive may be meant to wait for long in the background, so only the program's waits count.
Time Messenger::check_for_stall(std::unique_lock<std::mutex>& lock) {
  const OperationPtr oldest = std::ranges::min(operations(), {}, &Operation::awaited_since);
  const Time since = oldest->awaited_since();
  const Time now = Clock::now();
  if (now >= stalls_.due(since)) stalls_.note_hold(last_hold(hold_file_, now));
  if (now < stalls_.due(since)) return stalls_.due(since);
  const StallReport report =
      stalls_.report_message(table_.describe(rank_), oldest->request.name, since, Clock::now());
  lock.unlock();
  log(report.fatal ? LogLevel::error : LogLevel::warning, report.text);
  owner_.stalled(report.fatal);
  if (report.fatal) {
    std::this_thread::sleep_for(kTimeToBeObserved);
    owner_.abort_job(report.text);
  }
  lock.lock();
  return Clock::now();
}

}  // namespace hvd
