// The hosts of an elastic job: which are listed, which are connected, and which are kept out. The
// table is a pure state machine. A host keeps its index for the whole job.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "config/job_spec.h"
#include "launcher/policy/alarm.h"
#include "launcher/policy/effects.h"
#include "launcher/policy/host_error.h"

namespace hvd {

class HostTable {
 public:
  // A host keeps failing when it has this many failures within this time.
  static constexpr size_t kMaxFailures = 3;
  static constexpr Seconds kFailureWindow{600};
  // The backoff before another try doubles from a second up to this.
  static constexpr Seconds kMaxBackoff{60};

  // Without a cooldown, a host that is lost or drained is tried again after this, doubling too.
  static constexpr Seconds kFirstReturn{5};

  struct Options {
    bool fixed = false;  // The list never changes.
    std::optional<JobSpec::Elastic::Cooldown> cooldown;
    uint64_t seed = 0;
  };

  HostTable(const Options& options, PolicyEffects& effects);

  // Replaces the list of hosts that the job may use.
  void list(const std::vector<Host>& hosts);
  // The host is not used, until the others fall short.
  void avoid(const std::string& name);
  // Begins with hosts that the caller is connecting already.
  void adopt(const std::vector<Host>& hosts);
  void ready(int host, int slots, int max_slots);
  // `error` is empty if the host was released.
  void disconnected(int host, const HostError& error, Seconds now);
  // The host's agent was told to stop. The host returns later, with a new agent.
  void drain(int host, Seconds now);
  // Returns the words for a message, such as "blacklisted for 10 s".
  std::string blacklist(int host, Seconds now);
  // The same for a host that is lost, which stays out only if it keeps failing.
  std::string lose(int host, bool is_needed, Seconds now);
  // Returns whether the host keeps failing.
  bool count_failure(int host, Seconds now);
  // A worker on the host has ended before it joined, or has joined.
  void start_failed(int host, Seconds now);
  void start_succeeded(int host) { entries_[host].failed_starts = 0; }

  // Ends cooldowns, adds hosts until `wanted` slots are expected, and releases the hosts that have
  // no use and no worker. Avoided hosts return if the others lack `needed` slots. `workers` has the
  // number on each host.
  void update(Alarm& alarm, int needed, int wanted, const std::vector<int>& workers);

  [[nodiscard]] int size() const { return static_cast<int>(entries_.size()); }
  [[nodiscard]] const std::string& name(int host) const { return entries_[host].address.name; }
  // The slots that may be used now.
  [[nodiscard]] int slots(int host) const;
  [[nodiscard]] int total_slots() const;
  [[nodiscard]] int slots_without(int host) const { return total_slots() - slots(host); }
  [[nodiscard]] Seconds next_start(int host) const { return entries_[host].next_start; }
  [[nodiscard]] bool is_connecting() const;
  // Why a worker's slot on the host may not be used.
  [[nodiscard]] std::string reason_to_leave(int host) const;

  // Whether waiting cannot bring `needed` slots. Before the job has started, a host's first error
  // counts as permanent if it would stop a static job from being tried again.
  [[nodiscard]] bool can_never_have(int needed, bool started, int without_host = -1) const;
  // Says that the job cannot get `need`, and what is wrong with the hosts that give no slot. It has
  // the status for that, if one is known.
  [[nodiscard]] HostError shortage(const std::string& need) const;

 private:
  enum class Link { none, connecting, ready, released };
  enum class State { good, draining, blacklisted };
  struct Entry {
    Host address;
    bool listed = false;
    bool avoided = false;
    Link link = Link::none;
    int default_slots = 1;
    int max_slots = kMaxRanksPerHost;
    State state = State::good;
    Seconds cooldown_end = kNever;
    int cooldowns = 0;
    Seconds last_exclusion{};
    std::deque<Seconds> failures;
    HostError error;  // From the latest try to connect.
    int failed_tries = 0;
    Seconds next_try{};
    int failed_starts = 0;
    Seconds next_start{};

    [[nodiscard]] bool is_available() const { return listed && !avoided && state == State::good; }
    [[nodiscard]] int capacity() const {
      return std::min(address.slots.value_or(default_slots), max_slots);
    }
  };

  void stop_avoiding_if_short(int needed);
  void exclude(Entry& entry, State state, bool may_return, Seconds now);
  static std::string describe_blacklisting(const Entry& entry, Seconds now);

  Options options_;
  PolicyEffects& effects_;
  std::mt19937_64 random_;
  std::vector<Entry> entries_;
  std::set<std::string> avoided_;
  std::map<std::tuple<std::string, std::string, int>, int> index_of_;
};

}  // namespace hvd
