#pragma once

#include <functional>
#include <list>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/base/clock.h"
#include "runtime/engine/request.h"

namespace hvd {

// An operation that every member has now submitted, or has joined instead.
struct Match {
  Request request;      // The first that was heard.
  std::string problem;  // If not empty, why the operation cannot run.
  std::vector<std::vector<int64_t>> rows_by_member;
  std::vector<bool> submitted;  // By member.
  int last_member = 0;          // Whose request completed it.
};

// An operation that some members have submitted and others have not.
struct Unmatched {
  std::string_view name;
  Time since;
  std::vector<int> missing;
};

// Matches requests by name. A pure state machine: every member feeds its own copy the same requests
// in the same order, and so draws the same conclusions without anyone announcing them.
class Matcher {
 public:
  // `describe` names a member in messages.
  Matcher(int members, std::function<std::string(int)> describe)
      : describe_(std::move(describe)), joined_(members) {}

  // Appends to `matches` whatever this encoded request completes.
  void hear(int member, std::string_view encoded, Time now, std::vector<Match>& matches);

  [[nodiscard]] bool anyone_joined() const { return joined_count_ > 0; }
  // Oldest first. A join is left out: it is meant to wait.
  [[nodiscard]] std::vector<Unmatched> unmatched_before(Time limit) const;
  [[nodiscard]] Time oldest_unmatched() const;

 private:
  struct Entry {
    Match match;
    std::string encoded;
    int first_member = 0;
    size_t heard = 0;
    Time since;
  };
  using EntryRef = std::list<Entry>::iterator;

  [[nodiscard]] bool is_complete(const Entry& entry) const;
  EntryRef conclude(EntryRef entry, std::vector<Match>& matches);

  std::function<std::string(int)> describe_;
  std::list<Entry> entries_;  // In order of first mention.
  std::unordered_map<std::string_view, EntryRef> by_name_;
  std::vector<bool> joined_;
  size_t joined_count_ = 0;
};

}  // namespace hvd
