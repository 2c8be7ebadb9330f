// The hosts of an elastic job: which are on offer, which are reached, and which are kept out. It is
// a pure state machine. A host keeps its index for the whole job.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "config/job_spec.h"
#include "launcher/policy/alarm.h"

namespace hvd {

class HostTable {
 public:
  // A host keeps failing when it has this many failures within this time.
  static constexpr size_t kMaxFailures = 3;
  static constexpr Seconds kFailureWindow{600};
  // Pauses before trying again double from a second up to this.
  static constexpr Seconds kMaxBackoff{60};

  struct Effects {
    virtual ~Effects() = default;
    // Answered by ready() or disconnected().
    virtual void reach(int host, const Host& address) = 0;
    // Answered by disconnected().
    virtual void release(int host) = 0;
    virtual void warn(const std::string& text) = 0;
  };

  struct Options {
    bool fixed = false;  // The list never changes.
    std::optional<JobSpec::Elastic::Cooldown> cooldown;
    uint64_t seed = 0;
  };

  struct Problem {
    std::string text;
    int status = 0;  // Not zero if its agent says that the job cannot run there.
  };

  HostTable(const Options& options, Effects& effects);

  // All the hosts that are on offer now.
  void list(const std::vector<Host>& hosts);
  // `slots` serves if the list gives no count. `most` limits one that it gives, now or later.
  void ready(int host, int slots, int most);
  // Without a problem if it was released.
  void disconnected(int host, const Problem& problem, Seconds now);
  // Its agent was told to stop. It may return once it has left the list, or after a cooldown.
  void drain(int host, Seconds now);
  // Returns the words that say so.
  std::string blacklist(int host, Seconds now);
  // Notes a failure there, and says whether the host keeps failing.
  bool count_failure(int host, Seconds now);
  // A worker there has ended before it joined, or has joined.
  void start_failed(int host, Seconds now);
  void start_succeeded(int host) { entries_[host].failed_starts = 0; }

  // Ends cooldowns. Reaches hosts until `wanted` slots are in sight, and releases those that have
  // no use and no worker. `workers` is by host.
  void update(Alarm& alarm, int wanted, const std::vector<int>& workers);

  [[nodiscard]] int size() const { return static_cast<int>(entries_.size()); }
  [[nodiscard]] const std::string& name(int host) const { return entries_[host].address.name; }
  // Those that may be used now.
  [[nodiscard]] int slots(int host) const;
  [[nodiscard]] int total_slots() const;
  [[nodiscard]] Seconds next_start(int host) const { return entries_[host].next_start; }
  [[nodiscard]] bool is_connecting() const;
  // Why a worker's slot there may not be used.
  [[nodiscard]] std::string reason_to_leave(int host) const;

  // Whether waiting cannot bring `needed` slots. Before the job has started, a host's first problem
  // counts as lasting if it would stop a static job from being tried again.
  [[nodiscard]] bool can_never_have(int needed, bool started) const;
  // What is wrong with the hosts that give no slot, and the status for it, if one is known.
  [[nodiscard]] Problem errors() const;

 private:
  enum class Link { none, connecting, ready, released };
  enum class State { good, draining, blacklisted };
  struct Entry {
    Host address;
    bool listed = false;
    Link link = Link::none;
    int default_slots = 1;
    int most_slots = kMaxRanksPerHost;
    State state = State::good;
    Seconds cooldown_end = kNever;
    int cooldowns = 0;
    std::deque<Seconds> failures;
    Problem problem;  // Of the latest try to reach it.
    int failed_tries = 0;
    Seconds next_try{};
    int failed_starts = 0;
    Seconds next_start{};

    [[nodiscard]] bool is_available() const { return listed && state == State::good; }
    [[nodiscard]] int capacity() const {
      return std::min(address.slots.value_or(default_slots), most_slots);
    }
  };

  void exclude(Entry& entry, State state, Seconds now);

  Options options_;
  Effects& effects_;
  std::mt19937_64 random_;
  std::vector<Entry> entries_;
  std::map<std::tuple<std::string, std::string, int>, int> index_of_;
};

}  // namespace hvd
