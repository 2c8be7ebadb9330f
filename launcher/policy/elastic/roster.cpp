#include "launcher/policy/elastic/roster.h"

#include <cmath>
#include <utility>

#include "common/strings.h"
#include "common/text.h"

namespace hvd::elastic {
namespace {

Time pause_after(int failures) {
  return std::min(Time(std::exp2(failures - 1)), Roster::kLongestPause);
}

}  // namespace

Roster::Roster(const Rules& rules, Effects& effects)
    : rules_(rules), effects_(effects), random_(rules.seed) {}

void Roster::list(const std::vector<Host>& hosts) {
  for (Entry& entry : entries_) entry.listed = false;
  for (const Host& host : hosts) {
    const auto [found, is_new] = index_of_.try_emplace({host.name, host.user, host.port}, size());
    Entry& entry = is_new ? entries_.emplace_back() : entries_[found->second];
    entry.address = host;
    entry.listed = true;
  }
  for (Entry& entry : entries_) {
    if (entry.listed) continue;
    entry.failed_tries = 0;
    entry.next_try = {};
    entry.problem = {};
    // Not while its agent still waits for the workers to leave.
    if (entry.standing == Standing::draining && entry.link != Link::ready) {
      entry.standing = Standing::good;
    }
  }
}

void Roster::ready(int host, int slots, int most) {
  Entry& entry = entries_[host];
  entry.link = Link::ready;
  entry.default_slots = slots;
  entry.most_slots = most;
  entry.problem = {};
}

void Roster::disconnected(int host, const Problem& problem, Time now) {
  Entry& entry = entries_[host];
  const bool was_released = std::exchange(entry.link, Link::none) == Link::released;
  if (was_released || !entry.is_welcome()) return;
  entry.next_try = now + pause_after(++entry.failed_tries);
  if (std::exchange(entry.problem, problem).text == problem.text) return;
  effects_.warn(cat("cannot use ", name(host), " for now: ", problem.text));
}

void Roster::drain(int host, Time now) {
  if (entries_[host].standing == Standing::good) keep_out(entries_[host], Standing::draining, now);
}

std::string Roster::blacklist(int host, Time now) {
  Entry& entry = entries_[host];
  keep_out(entry, Standing::blacklisted, now);
  if (entry.pardon == kNever) return "blacklisted";
  return cat("blacklisted for ", std::lround((entry.pardon - now).count()), " s");
}

void Roster::keep_out(Entry& entry, Standing standing, Time now) {
  entry.standing = standing;
  entry.strikes.clear();
  entry.pardon = kNever;
  if (!rules_.cooldown) return;
  // The chance part keeps hosts that failed together from returning together.
  const auto [shortest, longest] = *rules_.cooldown;
  const double factor = std::exp2(++entry.cooldowns) + std::uniform_real_distribution()(random_);
  entry.pardon = now + Time(std::min(shortest * factor, longest));
}

bool Roster::strike(int host, Time now) {
  std::deque<Time>& strikes = entries_[host].strikes;
  strikes.push_back(now);
  while (strikes.size() > kMaxStrikes || strikes.front() < now - kStrikeMemory) {
    strikes.pop_front();
  }
  return strikes.size() == kMaxStrikes;
}

void Roster::false_start(int host, Time now) {
  Entry& entry = entries_[host];
  if (++entry.false_starts > 1) entry.next_start = now + pause_after(entry.false_starts - 1);
}

void Roster::tend(Alarm& alarm, int wanted, const std::vector<int>& workers) {
  int64_t in_sight = 0;
  for (int host = 0; host < size(); ++host) {
    Entry& entry = entries_[host];
    if (entry.link == Link::ready && workers[host] == 0 && !entry.is_welcome()) {
      entry.link = Link::released;
      effects_.release(host);
    }
    // A host that is on its way out leaves first, so that it returns with a new agent.
    if (entry.standing != Standing::good && entry.link != Link::ready &&
        alarm.is_due(entry.pardon)) {
      entry.standing = Standing::good;
    }
    if (entry.link == Link::ready && workers[host] > 0) entry.failed_tries = 0;
    // One that has failed before must not keep the spare hosts waiting.
    const bool is_likely = entry.link == Link::reaching && entry.failed_tries == 0;
    if (entry.is_welcome() && (entry.link == Link::ready || is_likely)) {
      in_sight += entry.capacity();
    }
  }
  for (int host = 0; host < size() && in_sight < wanted; ++host) {
    Entry& entry = entries_[host];
    if (entry.link != Link::none || !entry.is_welcome() || !alarm.is_due(entry.next_try)) continue;
    entry.link = Link::reaching;
    if (entry.failed_tries == 0) in_sight += entry.capacity();
    effects_.reach(host, entry.address);
  }
}

int Roster::slots(int host) const {
  const Entry& entry = entries_[host];
  return entry.link == Link::ready && entry.is_welcome() ? entry.capacity() : 0;
}

int Roster::total_slots() const {
  int total = 0;
  for (int host = 0; host < size(); ++host) total += slots(host);
  return total;
}

bool Roster::is_reaching() const {
  return std::ranges::count(entries_, Link::reaching, &Entry::link) > 0;
}

std::string Roster::reason_to_leave(int host) const {
  const Entry& entry = entries_[host];
  if (entry.standing == Standing::blacklisted) return cat(name(host), " is blacklisted");
  if (entry.standing == Standing::draining) {
    return cat("the agent on ", name(host), " was told to stop");
  }
  if (!entry.listed) return cat(name(host), " is no longer listed");
  return cat(name(host), " now has ", counted(entry.capacity(), "slot"));
}

bool Roster::is_hopeless(int needed, bool started) const {
  const auto is_refused = [](const Entry& entry) { return entry.problem.status != 0; };
  // So that the report has every host's problem.
  if (!started && is_reaching()) return false;
  if (!rules_.fixed) {
    return !started && total_slots() == 0 && std::ranges::any_of(entries_, is_refused);
  }
  int64_t possible = 0;
  for (const Entry& entry : entries_) {
    if (entry.standing != Standing::good && entry.pardon == kNever) continue;
    if (!started && entry.link != Link::ready && entry.failed_tries > 0) continue;
    possible +=
        entry.link == Link::ready ? entry.capacity() : entry.address.slots.value_or(kMaxRanks);
  }
  return possible < needed;
}

Roster::Problem Roster::obstacles() const {
  std::vector<std::string> lines;
  int status = 0;
  for (int host = 0; host < size(); ++host) {
    const Entry& entry = entries_[host];
    if (!entry.listed || slots(host) > 0) continue;
    if (status == 0) status = entry.problem.status;
    const std::string& problem = entry.problem.text;
    lines.push_back(entry.is_welcome()
                        ? cat(name(host), ": ", problem.empty() ? "not reached yet" : problem)
                        : reason_to_leave(host));
  }
  return {some_of(lines), status};
}

}  // namespace hvd::elastic
