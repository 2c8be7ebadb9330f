#include "runtime/transport/failure/failure_monitor.h"

namespace hvd {

FailureMonitor::FailureMonitor(const Layout& layout, const PeerTable& table, Reactor& reactor,
                               Duration timeout)
    : layout_(layout),
      table_(table),
      reactor_(reactor),
      state_(timeout),
      tree_(reactor, {.on_wake_up = std::bind_front(&FailureMonitor::on_wake_up, this),
                      .on_abort_notice = std::bind_front(&FailureMonitor::on_abort_notice, this),
                      .on_disconnect = std::bind_front(&FailureMonitor::on_disconnect, this)}) {}

void FailureMonitor::listen(Hooks hooks) {
  const auto guard = reactor_.lock();
  hooks_ = std::move(hooks);
  tree_.listen();
}

bool FailureMonitor::on_wake_up(uint64_t round) {
  if (round <= wake_up_round_.load()) return false;
  wake_up_round_.store(round);
  hooks_.on_wake_up();
  return true;
}

bool FailureMonitor::on_abort_notice(const AbortNotice& notice) {
  {
    const std::lock_guard lock(state_mutex_);
    if (!state_.add(notice, Clock::now())) return false;
  }
  has_notice_.store(true);
  notice_event_.signal();
  hooks_.on_abort_notice(notice);
  return true;
}

AbortNotice FailureMonitor::on_disconnect(int group_rank, int error) const {
  const int rank = layout_.ranks[group_rank];
  const bool has_died = error == IoResult::kClosed || error == ECONNRESET;
  return {.last_good_sequence = has_died ? hooks_.last_sequence_of(group_rank) : 0,
          .failed_rank = rank,
          .reason = cat(table_.describe(rank),
                        has_died ? " has died" : cat(" is unreachable (", errno_text(error), ")"))};
}

Time FailureMonitor::give_up_time(Time since) {
  if (!has_notice_.load()) return kNever;
  const std::lock_guard lock(state_mutex_);
  const AbortState::Deadline deadline = state_.deadline_for(sequence_ + 1, since);
  if (Clock::now() < deadline.give_up_at) return deadline.give_up_at;
  fatal_ = *deadline.notice;
  throw Error(ErrorKind::aborted, fatal_->reason);
}

Time FailureMonitor::check_wait(Time since) {
  const Time timer = hooks_.before_sleep(since);
  return std::min(timer, give_up_time(since));
}

void FailureMonitor::poll_links(PollSet links, Time since, Time deadline) {
  // The event is cleared before the notices are judged, so a later notice always ends the poll.
  if (has_notice_.load()) notice_event_.clear();
  const Time limit = std::min(deadline, check_wait(since));
  links.push_back({notice_event_.get(), POLLIN, 0});
  ::poll(links.data(), links.size(), poll_timeout(limit));
}

void FailureMonitor::link_broken(int group_rank, const IoResult& last) {
  peer_lost(group_rank, cat("lost the connection to ", table_.describe(layout_.ranks[group_rank]),
                            " (", last.problem(), ")"));
}

void FailureMonitor::peer_lost(int group_rank, const std::string& problem) {
  if (fatal_) fail(ErrorKind::aborted, fatal_->reason);
  // That rank may only have followed another out. The notice with the real cause is on its way.
  const Time since = Clock::now();
  const Time deadline = since + std::chrono::milliseconds(500);
  while (Clock::now() < deadline) poll_links({}, since, deadline);
  abort(problem, layout_.ranks[group_rank]);
  throw_if_aborted();
  fail(ErrorKind::aborted, problem);
}

void FailureMonitor::stop(const std::string& reason) {
  const auto guard = reactor_.lock();
  on_abort_notice({.failed_rank = table_.rank, .orderly = true, .reason = reason});
}

void FailureMonitor::leave(const AbortNotice& leave_notice) {
  // A rank that leaves because another has failed passes on the real cause.
  AbortNotice notice = fatal_ && fatal_->failed_rank != table_.rank ? *fatal_ : leave_notice;
  notice.last_good_sequence = sequence_;
  tree_.leave(notice);
}

}  // namespace hvd
