// A team's waiting and its endings. Its connections are in team_links.cpp.
#include "runtime/transport/process_group.h"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>

namespace hvd {
namespace {

// Not FUTEX_PRIVATE, and not std::atomic::wait: the word is shared between processes.
void futex_wait(std::atomic<uint32_t>& word, uint32_t expected, Time deadline) {
  // The steady clock is CLOCK_MONOTONIC, which this operation's absolute timeout uses.
  const auto nanoseconds = std::chrono::nanoseconds(deadline.time_since_epoch()).count();
  const timespec limit{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  ::syscall(SYS_futex, &word, FUTEX_WAIT_BITSET, expected, deadline == kNever ? nullptr : &limit,
            nullptr, FUTEX_BITSET_MATCH_ANY);
}

void futex_wake(std::atomic<uint32_t>& word) {
  ::syscall(SYS_futex, &word, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

}  // namespace

ProcessGroup::ProcessGroup(const TransportContext& transport, uint64_t context_id,
                           std::vector<int> ranks, const CancelCheck& check_cancel)
    : transport_(transport),
      context_id_(context_id),
      layout_(transport.peer_table, std::move(ranks)),
      tuning_(transport.settings.tuning),
      abort_state_(transport.settings.failure_timeout),
      notices_(transport.reactor,
               {[this](uint64_t round) { return hear_summons(round); },
                [this](const AbortNotice& notice) { return hear_ending(notice); },
                [this](int group_rank, int error) { return vanished(group_rank, error); }}) {
  if (layout_.is_leader()) link_leaders(check_cancel);
  share_memory(check_cancel);
}

void ProcessGroup::listen(Listener listener) {
  const auto guard = transport_.reactor.lock();
  listener_ = std::move(listener);
  for (auto& [group_rank, socket] : unheard_neighbours_)
    notices_.add_neighbour(group_rank, std::move(socket));
  unheard_neighbours_.clear();
}

bool ProcessGroup::sleep_until(const std::function<bool()>& ready, Time deadline,
                               const std::vector<pollfd>* sockets) {
  std::atomic<uint32_t>& sleep = my_flags().sleep;
  const Time since = Clock::now();
  for (;;) {
    sleep.store(sockets != nullptr ? RankFlags::on_poll : RankFlags::on_futex,
                std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    const bool is_ready = ready();
    const Time limit = is_ready ? kNever : std::min(deadline, wake_up_time(since));
    if (is_ready || Clock::now() >= deadline) {
      sleep.store(RankFlags::awake, std::memory_order_relaxed);
      return is_ready;
    }
    if (sockets == nullptr) {
      futex_wait(sleep, RankFlags::on_futex, limit);
    } else {
      std::vector<pollfd> watched = *sockets;
      watched.push_back({leader_bell_.get(), POLLIN, 0});
      ::poll(watched.data(), watched.size(), poll_timeout(limit));
      if (watched.back().revents != 0) leader_bell_.clear();
    }
  }
}

int ProcessGroup::note_processor() {
  const int mine = ::sched_getcpu() + 1;
  std::atomic<int>& noted = my_flags().processor;
  if (noted.load(std::memory_order_relaxed) != mine) noted.store(mine, std::memory_order_relaxed);
  return mine;
}

// A member that is queued behind this one gains nothing from its spinning, and yielding does not
// reach it if the scheduler has it in another group. Waking from a sleep also finds a free core.
bool ProcessGroup::shares_processor() {
  const int mine = note_processor();
  for (int local_index = 0; mine > 0 && local_index < layout_.local_size(); ++local_index) {
    const RankFlags& flags = region_->flags(local_index);
    if (local_index != layout_.local_index &&
        flags.processor.load(std::memory_order_relaxed) == mine &&
        flags.sleep.load(std::memory_order_relaxed) == RankFlags::awake) {
      return true;
    }
  }
  return false;
}

void ProcessGroup::rouse(int local_index) {
  std::atomic<uint32_t>& sleep = region_->flags(local_index).sleep;
  const uint32_t was = sleep.exchange(RankFlags::awake);
  if (was == RankFlags::on_futex) futex_wake(sleep);
  if (was == RankFlags::on_poll) leader_bell_.signal();
}

void ProcessGroup::wake_progress() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake(layout_.local_index);
}

void ProcessGroup::sync_local() {
  const int count = layout_.local_size();
  if (count == 1) return;
  my_flags().barriers.store(++barriers_, std::memory_order_release);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  int arrived = 0;
  const auto all_arrived = [&] {
    while (arrived < count &&
           region_->flags(arrived).barriers.load(std::memory_order_acquire) >= barriers_) {
      ++arrived;
    }
    return arrived == count;
  };
  // The rank whose fence is the last sees all arrivals here, so the others need wake nobody.
  if (all_arrived()) {
    for (int local_index = 0; local_index < count; ++local_index) wake(local_index);
  } else {
    await(all_arrived, true);
  }
}

bool ProcessGroup::all_local(bool vote) {
  my_flags().vote.store(vote, std::memory_order_relaxed);
  sync_local();
  for (int local_index = 0; local_index < layout_.local_size(); ++local_index) {
    if (!region_->flags(local_index).vote.load(std::memory_order_relaxed)) return false;
  }
  return true;
}

std::vector<int> ProcessGroup::stragglers() const {
  std::vector<int> members;
  for (int local_index = 0; local_index < layout_.local_size(); ++local_index) {
    const RankFlags& flags = region_->flags(local_index);
    if (flags.barriers < barriers_ && !flags.on_network)
      members.push_back(layout_.local()[local_index]);
  }
  return members;
}

std::byte* ProcessGroup::claim_staging() {
  if (std::exchange(staging_in_use_, true)) sync_local();
  return region_->staging();
}

bool ProcessGroup::hear_summons(uint64_t round) {
  if (round <= summoned_round_.load()) return false;
  summoned_round_.store(round);
  wake_progress();
  listener_.summoned();
  return true;
}

bool ProcessGroup::hear_ending(const AbortNotice& notice) {
  {
    const std::lock_guard lock(fate_mutex_);
    if (!abort_state_.add(notice, Clock::now())) return false;
  }
  has_ending_.store(true);
  ending_heard_.signal();
  wake_progress();
  listener_.notice(notice);
  return true;
}

AbortNotice ProcessGroup::vanished(int group_rank, int error) const {
  const int rank = layout_.ranks[group_rank];
  if (error != IoResult::kClosed && error != ECONNRESET) {
    return {0, rank, false, cat(describe(group_rank), " is unreachable (", errno_text(error), ")")};
  }
  AbortNotice notice{AbortNotice::kUnknownSequence, rank, false,
                     cat(describe(group_rank), " has died")};
  if (layout_.node_of[group_rank] == layout_.node) {
    const auto local_index =
        std::ranges::find(layout_.local(), group_rank) - layout_.local().begin();
    notice.last_good_sequence = region_->flags(static_cast<int>(local_index)).steps.load();
  }
  return notice;
}

Time ProcessGroup::give_up_time(Time since) {
  if (!has_ending_.load()) return kNever;
  const std::lock_guard lock(fate_mutex_);
  const AbortState::Deadline deadline = abort_state_.deadline_for(steps_ + 1, since);
  if (Clock::now() < deadline.give_up_at) return deadline.give_up_at;
  fatal_ = *deadline.notice;
  throw Error(ErrorKind::aborted, fatal_->reason);
}

Time ProcessGroup::wake_up_time(Time since) {
  const Time alarm = listener_.sleeping(since);
  return std::min(alarm, give_up_time(since));
}

void ProcessGroup::abort(const std::string& reason, int failed_rank) {
  notices_.announce({0, failed_rank, false, reason});
}

void ProcessGroup::stop(const std::string& reason) {
  const auto guard = transport_.reactor.lock();
  hear_ending({0, transport_.peer_table.rank, true, reason});
}

void ProcessGroup::lost(int group_rank, const std::string& problem) {
  // That member may only have followed another out. The notice with the real cause is on its way.
  constexpr std::chrono::milliseconds kTimeForNotice{500};
  await([] { return false; }, false, Clock::now() + kTimeForNotice);
  abort(problem, layout_.ranks[group_rank]);
  throw_if_aborted();
  throw Error(ErrorKind::aborted, problem);
}

void ProcessGroup::leave(const AbortNotice& leave_notice) {
  // A rank that leaves because another has keeps the blame where it belongs.
  AbortNotice notice =
      fatal_ && fatal_->failed_rank != transport_.peer_table.rank ? *fatal_ : leave_notice;
  notice.last_good_sequence = steps_;
  notices_.leave(notice);
}

}  // namespace hvd
