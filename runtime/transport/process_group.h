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
struct TransportContext {
  const Settings& settings;
  const PeerTable& peer_table;
  Reactor& reactor;
  Acceptor& acceptor;
};

// The members of one process set, connected: by shared memory within a node, by TCP between nodes,
// and by a notice tree. Teams share no channel, so they progress independently.
//
// One thread at a time, the driver, moves data and waits; a method that others may call says so.
// Every wait ends with data, with its deadline, or by throwing the team's ending.
class ProcessGroup {
 public:
  struct Listener {
    // These two are called holding the reactor's lock.
    std::function<void()> summoned;
    std::function<void(const AbortNotice&)> notice;
    // Called by the driver before it sleeps in a wait that began at `since`, and again at the time
    // that it returns.
    std::function<Time(Time since)> sleeping;
  };

  // Collective. `serial` tells this team's connections from other teams'.
  ProcessGroup(const TransportContext& transport, uint64_t context_id, std::vector<int> ranks,
               const CancelCheck& check_cancel);
  // Starts listening for notices. Those sent earlier are not lost.
  void listen(Listener listener);

  [[nodiscard]] uint64_t context_id() const { return context_id_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const Settings& settings() const { return transport_.settings; }
  [[nodiscard]] const PeerTable& peer_table() const { return transport_.peer_table; }
  [[nodiscard]] const SharedRegion& region() const { return *region_; }
  [[nodiscard]] std::string describe(int group_rank) const {
    return transport_.peer_table.describe(layout_.ranks[group_rank]);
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
  void wake(int local_index) {
    if (region_->flags(local_index).sleep.load(std::memory_order_relaxed) != RankFlags::awake)
      rouse(local_index);
  }
  // Any thread: makes this rank's driver look again.
  void wake_progress();

  // ---- Moving data ----

  // A barrier among the local members, which orders their accesses to the window.
  void sync_local();
  // The same, which also says whether all gave true. Another barrier must precede the next one.
  bool all_local(bool vote);
  [[nodiscard]] const DescriptorSocket& descriptor_socket() const { return descriptor_socket_; }
  // The local members that have not reached this rank's latest barrier, and have no excuse.
  [[nodiscard]] std::vector<int> stragglers() const;
  // The window, once no local member is still reading an earlier algorithm's data from it.
  std::byte* claim_staging();
  // Call when all local members are known to have left the window.
  void release_staging() { staging_in_use_ = false; }

  // Made at first use, which both ends must come to. A later member dials, an earlier one waits.
  enum class Lifetime { persistent, transient };
  const Descriptor& data_link(int group_rank, Lifetime lifetime);
  // Both ends of each must have done this before either asks for it again.
  void close_passing_links() { passing_links_.clear(); }
  void set_on_network(bool is) { my_flags().on_network.store(is, std::memory_order_relaxed); }
  // Returns whether `move_some()` soon became true. It is not tried where a caller is computing.
  template <typename Copy>
  bool spin_on_network(Copy& move_some) {
    return !in_background_ && spin_until(move_some);
  }
  // Sleeps until a socket may be ready, in a wait that has seen no progress since `since`.
  void wait_for_sockets(std::vector<pollfd> sockets, Time since);
  // For leaders: the link to a leader at a distance that is a power of two.
  [[nodiscard]] const Descriptor& agreement_link(int node) const;
  // Throws the best explanation for a broken connection.
  [[noreturn]] void lost(int group_rank, const std::string& problem);
  [[noreturn]] void lost(int group_rank, const IoResult& last) {
    lost(group_rank,
         cat("lost the connection to ", describe(group_rank), " (", last.problem(), ")"));
  }

  // ---- Steps and endings ----

  void advance_sequence() { my_flags().steps.store(++steps_, std::memory_order_release); }
  // Throws if the step that comes next cannot be finished.
  void throw_if_aborted() {
    if (has_ending_.load(std::memory_order_acquire)) give_up_time(Clock::now());
  }
  // Any thread: calls every member to this round, even those that have nothing to wait for.
  void send_wake_up(uint64_t round) { notices_.send_wake_up(round); }
  [[nodiscard]] uint64_t wake_up_round() const { return summoned_round_.load(); }
  // Any thread: ends every wait of every member.
  void abort(const std::string& reason, int failed_rank = -1);
  // Any thread: ends this rank's waits.
  void stop(const std::string& reason);
  // The ending that a wait has thrown, if any.
  [[nodiscard]] const std::optional<AbortNotice>& fatal_notice() const { return fatal_; }
  // Once there is no driver any more: tells the others how far this rank got.
  void leave(const AbortNotice& leave_notice);

 private:
  template <typename Ready>
  bool spin_until(Ready& ready);
  bool sleep_until(const std::function<bool()>& ready, Time deadline,
                   const std::vector<pollfd>* sockets);
  void rouse(int local_index);
  [[nodiscard]] bool shares_processor();
  [[nodiscard]] RankFlags& my_flags() const { return region_->flags(layout_.local_index); }

  void share_memory(const CancelCheck& check_cancel);
  void link_leaders(const CancelCheck& check_cancel);
  Descriptor connect(int group_rank, LinkId::Purpose purpose, const CancelCheck& check_cancel);

  bool hear_summons(uint64_t round);
  bool hear_ending(const AbortNotice& notice);
  [[nodiscard]] AbortNotice vanished(int group_rank, int error) const;
  // When a wait that began at `since` must be given up; throws if that time has come.
  Time give_up_time(Time since);
  // That, or the listener's alarm if it is earlier.
  Time wake_up_time(Time since);

  TransportContext transport_;
  uint64_t context_id_;
  Layout layout_;
  std::unique_ptr<SharedRegion> region_;
  DescriptorSocket descriptor_socket_;
  EventFd leader_bell_;  // Wakes the leader when it sleeps in poll() instead of on its futex.
  std::map<int, Descriptor> agreement_links_;  // By node.
  std::map<int, Descriptor> data_links_;       // By member, made on demand.
  std::map<int, Descriptor> passing_links_;    // The same.
  std::vector<std::pair<int, Descriptor>> unheard_neighbours_;

  Tuning tuning_;
  bool in_background_ = false;
  uint64_t barriers_ = 0;
  uint64_t steps_ = 0;
  bool staging_in_use_ = false;
  std::optional<AbortNotice> fatal_;

  std::atomic<uint64_t> summoned_round_{0};
  std::atomic<bool> has_ending_{false};
  EventFd ending_heard_;
  std::mutex fate_mutex_;
  AbortState abort_state_;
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
bool ProcessGroup::spin_until(Ready& ready) {
  constexpr std::chrono::microseconds kSpinTime{100};
  constexpr int kLooksPerYield = 64;
  constexpr int kOversubscribedYields = 4;
  constexpr std::chrono::microseconds kOversubscribedTime{30};
  if (transport_.peer_table.oversubscribed) {
    // Yields alone would be over at once on a core that nobody else wants.
    const Time limit = Clock::now() + kOversubscribedTime;
    for (int i = 0; i < kOversubscribedYields || Clock::now() < limit; ++i) {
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
