#pragma once

#include <poll.h>
#include <sched.h>

#include <functional>
#include <map>
#include <memory>
#include <span>

#include "runtime/transport/failure/notice_tree.h"
#include "runtime/transport/shm/descriptor_socket.h"
#include "runtime/transport/shm/shared_region.h"
#include "runtime/transport/tcp/acceptor.h"

namespace hvd {

// What the teams of one generation have in common.
struct Fabric {
  const Settings& settings;
  const Directory& directory;
  Reactor& reactor;
  Switchboard& switchboard;
};

// The members of one process set, connected: by shared memory within a node, by TCP between nodes,
// and by a notice tree. Teams share no channel, so they progress independently.
//
// One thread at a time, the driver, moves data and waits; a method that others may call says so.
// Every wait ends with data, with its deadline, or by throwing the team's ending.
class Team {
 public:
  struct Listener {
    // These two are called holding the reactor's lock.
    std::function<void()> summoned;
    std::function<void(const Ending&)> ending;
    // Called by the driver before it sleeps in a wait that began at `since`, and again at the time
    // that it returns.
    std::function<Time(Time since)> sleeping;
  };

  // Collective. `serial` tells this team's connections from other teams'.
  Team(const Fabric& fabric, uint64_t serial, std::vector<int> ranks, const Checkpoint& checkpoint);
  // Starts listening for notices. Those sent earlier are not lost.
  void listen(Listener listener);

  [[nodiscard]] uint64_t serial() const { return serial_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const Settings& settings() const { return fabric_.settings; }
  [[nodiscard]] const Directory& directory() const { return fabric_.directory; }
  [[nodiscard]] const Segment& segment() const { return *segment_; }
  [[nodiscard]] std::string describe(int member) const {
    return fabric_.directory.describe(layout_.ranks[member]);
  }

  // Every member must change it at the same step, when none is still using the window.
  [[nodiscard]] Tuning& tuning() { return tuning_; }

  // ---- Waiting ----

  // Tells the local members where this one runs. Best called when there is time to spare.
  int note_processor();
  // Whether the driver is the progress thread, which shares its core with the program's work.
  void set_in_background(bool is) { in_background_ = is; }

  // Waits until `ready()`, or returns false at the deadline. Whoever makes it true must wake this
  // rank. A leader may pass `sockets` to wait on as well, which `ready` keeps up to date.
  template <typename Ready>
  bool await(Ready ready, bool spin, Time deadline = kNever,
             const std::vector<pollfd>* sockets = nullptr) {
    return ready() || (spin && spin_until(ready)) || sleep_until(ready, deadline, sockets);
  }
  // Wakes a local rank if it sleeps. A seq_cst fence must lie between the news and this call: the
  // sleeper has one between saying that it sleeps and looking for news. Such fences have one order,
  // and the later of the two sees what came before the earlier. The news may be a third rank's, if
  // that rank's fence is known to be earlier than the caller's.
  void wake(int place) {
    if (segment_->seat(place).sleep.load(std::memory_order_relaxed) != Seat::awake) rouse(place);
  }
  // Any thread: makes this rank's driver look again.
  void wake_driver();

  // ---- Moving data ----

  // A barrier among the local members, which orders their accesses to the window.
  void sync_local();
  // The same, which also says whether all gave true. Another barrier must precede the next one.
  bool all_local(bool vote);
  [[nodiscard]] const Hatch& hatch() const { return hatch_; }
  // The local members that have not reached this rank's latest barrier, and have no excuse.
  [[nodiscard]] std::vector<int> laggards() const;
  // The window, once no local member is still reading an earlier algorithm's data from it.
  std::byte* claim_window();
  // Call when all local members are known to have left the window.
  void window_is_free() { window_in_use_ = false; }

  // Made at first use, which both ends must come to. A later member dials, an earlier one waits.
  enum class Tenure { lasting, passing };
  const Descriptor& data_link(int member, Tenure tenure);
  // Both ends of each must have done this before either asks for it again.
  void close_passing_links() { passing_links_.clear(); }
  void set_on_network(bool is) { my_seat().on_network.store(is, std::memory_order_relaxed); }
  // Returns whether `move_some()` soon became true. It is not tried where a caller is computing.
  template <typename Move>
  bool spin_on_network(Move& move_some) {
    return !in_background_ && spin_until(move_some);
  }
  // Sleeps until a socket may be ready, in a wait that has seen no progress since `since`.
  void wait_for_sockets(std::vector<pollfd> sockets, Time since);
  // For leaders: the link to a leader at a distance that is a power of two.
  [[nodiscard]] const Descriptor& agreement_link(int node) const;
  // Throws the best explanation for a broken connection.
  [[noreturn]] void lost(int member, const std::string& problem);
  [[noreturn]] void lost(int member, const Moved& last) {
    lost(member, cat("lost the connection to ", describe(member), " (", last.problem(), ")"));
  }

  // ---- Steps and endings ----

  void finish_step() { my_seat().steps.store(++steps_, std::memory_order_release); }
  // Throws if the step that comes next cannot be finished.
  void check_next_step() {
    if (has_ending_.load(std::memory_order_acquire)) give_up_time(Clock::now());
  }
  // Any thread: calls every member to this round, even those that have nothing to wait for.
  void summon(uint64_t round) { notices_.summon(round); }
  [[nodiscard]] uint64_t summoned_round() const { return summoned_round_.load(); }
  // Any thread: ends every wait of every member.
  void abort(const std::string& reason, int culprit = -1);
  // Any thread: ends this rank's waits.
  void stop(const std::string& reason);
  // The ending that a wait has thrown, if any.
  [[nodiscard]] const std::optional<Ending>& fatal_ending() const { return fatal_; }
  // Once there is no driver any more: tells the others how far this rank got.
  void leave(const Ending& farewell);

 private:
  template <typename Ready>
  bool spin_until(Ready& ready);
  bool sleep_until(const std::function<bool()>& ready, Time deadline,
                   const std::vector<pollfd>* sockets);
  void rouse(int place);
  [[nodiscard]] bool shares_processor();
  [[nodiscard]] Seat& my_seat() const { return segment_->seat(layout_.my_place); }

  void share_memory(const Checkpoint& checkpoint);
  void link_leaders(const Checkpoint& checkpoint);
  Descriptor connect(int member, LinkId::Purpose purpose, const Checkpoint& checkpoint);

  bool hear_summons(uint64_t round);
  bool hear_ending(const Ending& ending);
  [[nodiscard]] Ending vanished(int member, int error) const;
  // When a wait that began at `since` must be given up; throws if that time has come.
  Time give_up_time(Time since);
  // That, or the listener's alarm if it is earlier.
  Time wake_up_time(Time since);

  Fabric fabric_;
  uint64_t serial_;
  Layout layout_;
  std::unique_ptr<Segment> segment_;
  Hatch hatch_;
  Event leader_bell_;  // Wakes the leader when it sleeps in poll() instead of on its futex.
  std::map<int, Descriptor> agreement_links_;  // By node.
  std::map<int, Descriptor> data_links_;       // By member, made on demand.
  std::map<int, Descriptor> passing_links_;    // The same.
  std::vector<std::pair<int, Descriptor>> unheard_neighbours_;

  Tuning tuning_;
  bool in_background_ = false;
  uint64_t barriers_ = 0;
  uint64_t steps_ = 0;
  bool window_in_use_ = false;
  std::optional<Ending> fatal_;

  std::atomic<uint64_t> summoned_round_{0};
  std::atomic<bool> has_ending_{false};
  Event ending_heard_;
  std::mutex fate_mutex_;
  Fate fate_;
  Listener listener_;
  NoticeTree notices_;  // Last, so that no notice arrives while the rest is destroyed.
};

inline void relax_processor() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // Most cores ignore "yield".
#elif defined(__powerpc64__)
  asm volatile("or 1,1,1; or 2,2,2");  // Low priority among the core's threads, then normal again.
#endif
}

// Sleeping and waking cost tens of microseconds, so it pays to look for about that long first.
template <typename Ready>
bool Team::spin_until(Ready& ready) {
  constexpr std::chrono::microseconds kSpinTime{100};
  constexpr int kLooksPerYield = 64;
  constexpr int kCrowdedYields = 4;
  constexpr std::chrono::microseconds kCrowdedTime{30};
  if (fabric_.directory.crowded) {
    // Yields alone would be over at once on a core that nobody else wants.
    const Time limit = Clock::now() + kCrowdedTime;
    for (int i = 0; i < kCrowdedYields || Clock::now() < limit; ++i) {
      ::sched_yield();
      if (ready()) return true;
    }
    return false;
  }
  for (Time limit{};;) {
    for (int i = 0; i < kLooksPerYield; ++i) {
      relax_processor();
      if (ready()) return true;
    }
    if (shares_processor()) return false;
    const Time now = Clock::now();
    if (limit == Time{}) limit = now + kSpinTime;
    if (now >= limit) return false;
    // The awaited thread may be queued behind this one.
    ::sched_yield();
  }
}

}  // namespace hvd
