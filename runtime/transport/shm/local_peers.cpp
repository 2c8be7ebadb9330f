#include "runtime/transport/shm/local_peers.h"

#include <linux/futex.h>
#include <sys/syscall.h>

namespace hvd {
namespace {

// The word is shared between processes, so neither FUTEX_PRIVATE nor std::atomic::wait will do.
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

LocalPeers::LocalPeers(const Layout& layout, const Settings& settings, bool oversubscribed,
                       NodeHandles handles, FailureHandler& failures)
    : layout_(layout),
      oversubscribed_(oversubscribed),
      failures_(failures),
      region_(handles.memory, layout, settings),
      leader_event_(std::move(handles.leader_event)),
      descriptor_socket_(std::move(handles.descriptor_socket)) {}

bool LocalPeers::sleep_until(const std::function<bool()>& ready, Time deadline,
                             const PollSet* links) {
  std::atomic<uint32_t>& sleep = my_flags().sleep;
  const Time since = Clock::now();
  for (;;) {
    sleep.store(links != nullptr ? RankFlags::on_poll : RankFlags::on_futex,
                std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    const bool is_ready = ready();
    const Time limit = is_ready ? kNever : std::min(deadline, failures_.check_wait(since));
    if (is_ready || Clock::now() >= deadline) {
      sleep.store(RankFlags::awake, std::memory_order_relaxed);
      return is_ready;
    }
    if (links == nullptr) {
      futex_wait(sleep, RankFlags::on_futex, limit);
    } else {
      PollSet watched = *links;
      watched.push_back({leader_event_.get(), POLLIN, 0});
      ::poll(watched.data(), watched.size(), poll_timeout(limit));
      if (watched.back().revents != 0) leader_event_.clear();
    }
  }
}

int LocalPeers::publish_processor() {
  const int mine = ::sched_getcpu() + 1;
  std::atomic<int>& published = my_flags().processor;
  if (published.load(std::memory_order_relaxed) != mine)
    published.store(mine, std::memory_order_relaxed);
  return mine;
}

// A member that is queued behind this one gains nothing from its spinning, and yielding does not
// reach it if the scheduler has it in another group. Waking from a sleep also finds a free core.
bool LocalPeers::shares_processor() {
  const int mine = publish_processor();
  for (int i = 0; mine > 0 && i < layout_.local_size(); ++i) {
    const RankFlags& flags = region_.flags(i);
    if (i != layout_.local_index && flags.processor.load(std::memory_order_relaxed) == mine &&
        flags.sleep.load(std::memory_order_relaxed) == RankFlags::awake) {
      return true;
    }
  }
  return false;
}

void LocalPeers::wake_sleeper(std::atomic<uint32_t>& sleep) {
  const uint32_t was = sleep.exchange(RankFlags::awake);
  if (was == RankFlags::on_futex) futex_wake(sleep);
  if (was == RankFlags::on_poll) leader_event_.signal();
}

void LocalPeers::wake_self() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake(layout_.local_index);
}

void LocalPeers::barrier() {
  const int count = layout_.local_size();
  if (count == 1) return;
  my_flags().barriers.store(++barriers_, std::memory_order_release);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  int arrived = 0;
  const auto all_arrived = [&] {
    while (arrived < count &&
           region_.flags(arrived).barriers.load(std::memory_order_acquire) >= barriers_) {
      ++arrived;
    }
    return arrived == count;
  };
  // The rank whose fence is the last sees all arrivals here, so the others need wake nobody.
  if (all_arrived()) {
    for (int i = 0; i < count; ++i) wake(i);
  } else {
    wait(all_arrived, true);
  }
}

bool LocalPeers::barrier_and(bool value) {
  my_flags().barrier_value.store(value, std::memory_order_relaxed);
  barrier();
  for (int i = 0; i < layout_.local_size(); ++i) {
    if (!region_.flags(i).barrier_value.load(std::memory_order_relaxed)) return false;
  }
  return true;
}

std::vector<int> LocalPeers::stragglers() const {
  std::vector<int> members;
  for (int i = 0; i < layout_.local_size(); ++i) {
    const RankFlags& flags = region_.flags(i);
    if (flags.barriers < barriers_ && !flags.on_network) members.push_back(layout_.local()[i]);
  }
  return members;
}

std::byte* LocalPeers::claim_staging() {
  if (std::exchange(staging_in_use_, true)) barrier();
  return region_.staging();
}

}  // namespace hvd
