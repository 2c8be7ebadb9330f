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

Team::Team(const Fabric& fabric, uint64_t serial, std::vector<int> ranks,
           const Checkpoint& checkpoint)
    : fabric_(fabric),
      serial_(serial),
      layout_(fabric.directory, std::move(ranks)),
      tuning_(fabric.settings.tuning),
      fate_(fabric.settings.failure_timeout),
      notices_(fabric.reactor,
               {[this](uint64_t round) { return hear_summons(round); },
                [this](const Ending& ending) { return hear_ending(ending); },
                [this](int member, int error) { return vanished(member, error); }}) {
  if (layout_.i_lead()) link_leaders(checkpoint);
  share_memory(checkpoint);
}

void Team::listen(Listener listener) {
  const auto guard = fabric_.reactor.lock();
  listener_ = std::move(listener);
  for (auto& [member, socket] : unheard_neighbours_)
    notices_.add_neighbour(member, std::move(socket));
  unheard_neighbours_.clear();
}

bool Team::sleep_until(const std::function<bool()>& ready, Time deadline,
                       const std::vector<pollfd>* sockets) {
  std::atomic<uint32_t>& sleep = my_seat().sleep;
  const Time since = Clock::now();
  for (;;) {
    sleep.store(sockets != nullptr ? Seat::on_poll : Seat::on_futex, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    const bool is_ready = ready();
    const Time limit = is_ready ? kNever : std::min(deadline, wake_up_time(since));
    if (is_ready || Clock::now() >= deadline) {
      sleep.store(Seat::awake, std::memory_order_relaxed);
      return is_ready;
    }
    if (sockets == nullptr) {
      futex_wait(sleep, Seat::on_futex, limit);
    } else {
      std::vector<pollfd> watched = *sockets;
      watched.push_back({leader_bell_.get(), POLLIN, 0});
      ::poll(watched.data(), watched.size(), poll_timeout(limit));
      if (watched.back().revents != 0) leader_bell_.clear();
    }
  }
}

int Team::note_processor() {
  const int mine = ::sched_getcpu() + 1;
  std::atomic<int>& noted = my_seat().processor;
  if (noted.load(std::memory_order_relaxed) != mine) noted.store(mine, std::memory_order_relaxed);
  return mine;
}

// A member that is queued behind this one gains nothing from its spinning, and yielding does not
// reach it if the scheduler has it in another group. Waking from a sleep also finds a free core.
bool Team::shares_processor() {
  const int mine = note_processor();
  for (int place = 0; mine > 0 && place < layout_.local_size(); ++place) {
    const Seat& seat = segment_->seat(place);
    if (place != layout_.my_place && seat.processor.load(std::memory_order_relaxed) == mine &&
        seat.sleep.load(std::memory_order_relaxed) == Seat::awake) {
      return true;
    }
  }
  return false;
}

void Team::rouse(int place) {
  std::atomic<uint32_t>& sleep = segment_->seat(place).sleep;
  const uint32_t was = sleep.exchange(Seat::awake);
  if (was == Seat::on_futex) futex_wake(sleep);
  if (was == Seat::on_poll) leader_bell_.signal();
}

void Team::wake_driver() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake(layout_.my_place);
}

void Team::sync_local() {
  const int count = layout_.local_size();
  if (count == 1) return;
  my_seat().barriers.store(++barriers_, std::memory_order_release);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  int arrived = 0;
  const auto all_arrived = [&] {
    while (arrived < count &&
           segment_->seat(arrived).barriers.load(std::memory_order_acquire) >= barriers_) {
      ++arrived;
    }
    return arrived == count;
  };
  // The rank whose fence is the last sees all arrivals here, so the others need wake nobody.
  if (all_arrived()) {
    for (int place = 0; place < count; ++place) wake(place);
  } else {
    await(all_arrived, true);
  }
}

bool Team::all_local(bool vote) {
  my_seat().vote.store(vote, std::memory_order_relaxed);
  sync_local();
  for (int place = 0; place < layout_.local_size(); ++place) {
    if (!segment_->seat(place).vote.load(std::memory_order_relaxed)) return false;
  }
  return true;
}

std::vector<int> Team::laggards() const {
  std::vector<int> members;
  for (int place = 0; place < layout_.local_size(); ++place) {
    const Seat& seat = segment_->seat(place);
    if (seat.barriers < barriers_ && !seat.on_network) members.push_back(layout_.local()[place]);
  }
  return members;
}

std::byte* Team::claim_window() {
  if (std::exchange(window_in_use_, true)) sync_local();
  return segment_->window();
}

bool Team::hear_summons(uint64_t round) {
  if (round <= summoned_round_.load()) return false;
  summoned_round_.store(round);
  wake_driver();
  listener_.summoned();
  return true;
}

bool Team::hear_ending(const Ending& ending) {
  {
    const std::lock_guard lock(fate_mutex_);
    if (!fate_.hear(ending, Clock::now())) return false;
  }
  has_ending_.store(true);
  ending_heard_.signal();
  wake_driver();
  listener_.ending(ending);
  return true;
}

Ending Team::vanished(int member, int error) const {
  const int rank = layout_.ranks[member];
  if (error != Moved::kClosed && error != ECONNRESET) {
    return {0, rank, false, cat(describe(member), " is unreachable (", errno_text(error), ")")};
  }
  Ending ending{Ending::kUnknownStep, rank, false, cat(describe(member), " has died")};
  if (layout_.node_of[member] == layout_.my_node) {
    const auto place = std::ranges::find(layout_.local(), member) - layout_.local().begin();
    ending.last_good_step = segment_->seat(static_cast<int>(place)).steps.load();
  }
  return ending;
}

Time Team::give_up_time(Time since) {
  if (!has_ending_.load()) return kNever;
  const std::lock_guard lock(fate_mutex_);
  const Fate::Verdict verdict = fate_.judge(steps_ + 1, since);
  if (Clock::now() < verdict.give_up_at) return verdict.give_up_at;
  fatal_ = *verdict.ending;
  throw Error(ErrorKind::aborted, fatal_->reason);
}

Time Team::wake_up_time(Time since) {
  const Time alarm = listener_.sleeping(since);
  return std::min(alarm, give_up_time(since));
}

void Team::abort(const std::string& reason, int culprit) {
  notices_.announce({0, culprit, false, reason});
}

void Team::stop(const std::string& reason) {
  const auto guard = fabric_.reactor.lock();
  hear_ending({0, fabric_.directory.rank, true, reason});
}

void Team::lost(int member, const std::string& problem) {
  // That member may only have followed another out. The notice with the real cause is on its way.
  constexpr std::chrono::milliseconds kTimeForNotice{500};
  await([] { return false; }, false, Clock::now() + kTimeForNotice);
  abort(problem, layout_.ranks[member]);
  check_next_step();
  throw Error(ErrorKind::aborted, problem);
}

void Team::leave(const Ending& farewell) {
  // A rank that leaves because another has keeps the blame where it belongs.
  Ending ending = fatal_ && fatal_->culprit != fabric_.directory.rank ? *fatal_ : farewell;
  ending.last_good_step = steps_;
  notices_.leave(ending);
}

}  // namespace hvd
