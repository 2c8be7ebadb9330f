#include "launcher/policy/elastic/host_table.h"

#include <cmath>
#include <utility>

#include "common/strings.h"
#include "common/text.h"

namespace hvd {
namespace {

Seconds backoff(int failures) {
  return std::min(Seconds(std::exp2(failures - 1)), HostTable::kMaxBackoff);
}

}  // namespace

HostTable::HostTable(const Options& options, PolicyEffects& effects)
    : options_(options), effects_(effects), random_(options.seed) {}

void HostTable::list(const std::vector<Host>& hosts) {
  for (Entry& entry : entries_) entry.listed = false;
  for (const Host& host : hosts) {
    const auto [found, is_new] = index_of_.try_emplace({host.name, host.user, host.port}, size());
    Entry& entry = is_new ? entries_.emplace_back() : entries_[found->second];
    entry.address = host;
    entry.listed = true;
    entry.avoided = avoided_.contains(host.name);
  }
  for (Entry& entry : entries_) {
    if (entry.listed) continue;
    entry.failed_tries = 0;
    entry.next_try = {};
    entry.error = {};
    // A host stays draining while its agent still waits for the workers to leave.
    if (entry.state == State::draining && entry.link != Link::ready) {
      entry.state = State::good;
    }
  }
}

void HostTable::avoid(const std::string& name) {
  avoided_.insert(name);
  for (Entry& entry : entries_) entry.avoided |= entry.address.name == name;
}

void HostTable::stop_avoiding_if_short(int needed) {
  const auto is_untried = [](const Entry& entry) {
    return entry.is_available() && entry.link != Link::ready && entry.failed_tries == 0;
  };
  if (avoided_.empty() || total_slots() >= needed || std::ranges::any_of(entries_, is_untried))
    return;
  for (Entry& entry : entries_) {
    if (!entry.listed || !std::exchange(entry.avoided, false)) continue;
    avoided_.erase(entry.address.name);
    effects_.warn(entry.address.name + " is taken back, because --min-np needs its slots");
  }
}

void HostTable::adopt(const std::vector<Host>& hosts) {
  list(hosts);
  for (Entry& entry : entries_) entry.link = Link::connecting;
}

void HostTable::ready(int host, int slots, int max_slots) {
  Entry& entry = entries_[host];
  entry.link = Link::ready;
  entry.default_slots = slots;
  entry.max_slots = max_slots;
  entry.error = {};
}

void HostTable::disconnected(int host, const HostError& error, Seconds now) {
  Entry& entry = entries_[host];
  const bool was_released = std::exchange(entry.link, Link::none) == Link::released;
  if (was_released || !entry.is_available()) return;
  entry.next_try = now + backoff(++entry.failed_tries);
  if (std::exchange(entry.error, error).message() == error.message()) return;
  effects_.warn(cat("cannot use ", name(host), " for now: ", error.message()));
}

void HostTable::drain(int host, Seconds now) {
  if (entries_[host].state == State::good) exclude(entries_[host], State::draining, true, now);
}

std::string HostTable::blacklist(int host, Seconds now) {
  Entry& entry = entries_[host];
  exclude(entry, State::blacklisted, false, now);
  entry.failures.clear();
  return describe_blacklisting(entry, now);
}

std::string HostTable::lose(int host, bool is_needed, Seconds now) {
  if (count_failure(host, now) && !is_needed) return blacklist(host, now);
  exclude(entries_[host], State::blacklisted, true, now);
  return describe_blacklisting(entries_[host], now);
}

std::string HostTable::describe_blacklisting(const Entry& entry, Seconds now) {
  if (entry.cooldown_end == kNever) return "blacklisted";
  return cat("blacklisted for ", std::lround((entry.cooldown_end - now).count()), " s");
}

void HostTable::exclude(Entry& entry, State state, bool may_return, Seconds now) {
  entry.state = state;
  if (!options_.cooldown) {
    if (now > std::exchange(entry.last_exclusion, now) + kFailureWindow) entry.cooldowns = 0;
    const Seconds pause = std::min(kFirstReturn * std::exp2(entry.cooldowns++), kMaxBackoff);
    entry.cooldown_end = may_return ? now + pause : kNever;
    return;
  }
  // The jitter keeps hosts that failed together from returning together.
  const auto [shortest, longest] = *options_.cooldown;
  const double factor = std::exp2(++entry.cooldowns) + std::uniform_real_distribution()(random_);
  entry.cooldown_end = now + Seconds(std::min(shortest * factor, longest));
}

bool HostTable::count_failure(int host, Seconds now) {
  std::deque<Seconds>& failures = entries_[host].failures;
  failures.push_back(now);
  while (failures.size() > kMaxFailures || failures.front() < now - kFailureWindow) {
    failures.pop_front();
  }
  return failures.size() == kMaxFailures;
}

void HostTable::start_failed(int host, Seconds now) {
  Entry& entry = entries_[host];
  if (++entry.failed_starts > 1) entry.next_start = now + backoff(entry.failed_starts - 1);
}

void HostTable::update(Alarm& alarm, int needed, int wanted, const std::vector<int>& workers) {
  stop_avoiding_if_short(needed);
  int64_t expected = 0;
  for (int host = 0; host < size(); ++host) {
    Entry& entry = entries_[host];
    if (entry.link == Link::ready && workers[host] == 0 && !entry.is_available()) {
      entry.link = Link::released;
      effects_.release_host(host);
    }
    // A host that is on its way out leaves first, so that it returns with a new agent.
    if (entry.state != State::good && entry.link != Link::ready &&
        alarm.is_due(entry.cooldown_end)) {
      entry.state = State::good;
    }
    if (entry.link == Link::ready && workers[host] > 0) entry.failed_tries = 0;
    // A host that has failed before must not keep the spare hosts waiting.
    const bool is_likely = entry.link == Link::connecting && entry.failed_tries == 0;
    if (entry.is_available() && (entry.link == Link::ready || is_likely)) {
      expected += entry.capacity();
    }
  }
  for (int host = 0; host < size() && expected < wanted; ++host) {
    Entry& entry = entries_[host];
    if (entry.link != Link::none || !entry.is_available() || !alarm.is_due(entry.next_try))
      continue;
    entry.link = Link::connecting;
    if (entry.failed_tries == 0) expected += entry.capacity();
    effects_.add_host(host, entry.address);
  }
}

int HostTable::slots(int host) const {
  const Entry& entry = entries_[host];
  return entry.link == Link::ready && entry.is_available() ? entry.capacity() : 0;
}

int HostTable::total_slots() const {
  int total = 0;
  for (int host = 0; host < size(); ++host) total += slots(host);
  return total;
}

bool HostTable::is_connecting() const {
  return std::ranges::count(entries_, Link::connecting, &Entry::link) > 0;
}

std::string HostTable::reason_to_leave(int host) const {
  const Entry& entry = entries_[host];
  if (entry.state == State::blacklisted) return cat(name(host), " is blacklisted");
  if (entry.state == State::draining) {
    return cat("the agent on ", name(host), " was told to stop");
  }
  if (!entry.listed) return cat(name(host), " is no longer listed");
  if (entry.avoided) return cat(name(host), " is slow");
  return cat(name(host), " now has ", counted(entry.capacity(), "slot"));
}

bool HostTable::can_never_have(int needed, bool started, int without_host) const {
  const auto cannot_run = [](const Entry& entry) { return entry.error.status != 0; };
  // The job waits for all first tries, so that the report has every host's error.
  if (!started && is_connecting()) return false;
  if (!options_.fixed) {
    return !started && total_slots() == 0 && std::ranges::any_of(entries_, cannot_run);
  }
  int64_t possible = 0;
  for (const Entry& entry : entries_) {
    if (entry.state != State::good && entry.cooldown_end == kNever) continue;
    if (&entry - entries_.data() == without_host) continue;
    if (!started && entry.link != Link::ready && entry.failed_tries > 0) continue;
    possible +=
        entry.link == Link::ready ? entry.capacity() : entry.address.slots.value_or(kMaxRanks);
  }
  return possible < needed;
}

HostError HostTable::shortage(const std::string& need) const {
  std::vector<std::string> lines;
  int status = 0;
  for (int host = 0; host < size(); ++host) {
    const Entry& entry = entries_[host];
    if (!entry.listed || slots(host) > 0) continue;
    if (status == 0) status = entry.error.status;
    const std::string error = entry.error.message();
    lines.push_back(entry.is_available()
                        ? cat(name(host), ": ", error.empty() ? "not reached yet" : error)
                        : reason_to_leave(host));
  }
  return {.text = cat("the job cannot get ", need, ": its hosts give it ",
                      counted(total_slots(), "slot"),
                      lines.empty() ? "" : cat(" (", some_of(lines), ')')),
          .status = status};
}

}  // namespace hvd
