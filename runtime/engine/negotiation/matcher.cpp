#include "runtime/engine/negotiation/matcher.h"

#include <algorithm>

#include "common/error.h"

namespace hvd {
namespace {

struct RequestDifference {
  std::string what, first, second;
};

std::string set_change_text(const Request& request) {
  const auto& [ranks, id] = request.set_change;
  return id != 0 ? cat("removing set ", id) : cat("adding ranks ", shape_text(ranks));
}

std::optional<RequestDifference> compare_tensors(const TensorSpec& a, const TensorSpec& b,
                                                 bool uneven) {
  if (a.dtype != b.dtype)
    return RequestDifference{"dtype", cat(name_of(a.dtype)), cat(name_of(b.dtype))};
  const size_t skip = uneven && !a.shape.empty() ? 1 : 0;
  if (a.shape.size() == b.shape.size() &&
      std::equal(a.shape.begin() + skip, a.shape.end(), b.shape.begin() + skip)) {
    return std::nullopt;
  }
  return RequestDifference{uneven ? "shape after dimension 0" : "shape", shape_text(a.shape),
                           shape_text(b.shape)};
}

std::optional<RequestDifference> compare(const Request& a, const Request& b) {
  std::optional<RequestDifference> first;
  const auto check = [&](const char* what, auto value_of) {
    if (!first && value_of(a) != value_of(b)) first = {what, cat(value_of(a)), cat(value_of(b))};
  };
  check("operation", [](auto& r) { return name_of(r.kind); });
  check("number of tensors", [](auto& r) { return r.tensors.size(); });
  for (size_t i = 0, count = a.tensors.size(); !first && i < count; ++i) {
    first = compare_tensors(a.tensors[i], b.tensors[i], a.is_uneven());
    if (first && count > 1) first->what += cat(" of tensor ", i + 1, " of ", count);
  }
  check("reduce op", [](auto& r) { return name_of(r.reduce_op); });
  check("prescale factor", [](auto& r) { return r.prescale; });
  check("postscale factor", [](auto& r) { return r.postscale; });
  check("root rank", [](auto& r) { return r.root_rank; });
  check("device", [](auto& r) { return std::string_view(r.on_device ? "GPU" : "CPU"); });
  if (a.kind == OpKind::change_sets) check("change", set_change_text);
  return first;
}

}  // namespace

Matcher::EntryRef Matcher::next_of_name(EntryRef entry) {
  if (!entry->name_is_reused) return entries_.end();
  return std::find_if(std::next(entry), entries_.end(), [&](const Entry& later) {
    return later.match.request.name == entry->match.request.name;
  });
}

// A member's requests of one name go to that name's entries in order.
Matcher::EntryRef Matcher::entry_for(int group_rank, std::string_view encoded, Time now) {
  const auto known = by_name_.find(Request::name_in(encoded));
  for (auto entry = known != by_name_.end() ? known->second : entries_.end();
       entry != entries_.end();) {
    const Match& match = entry->match;
    if (!match.submitted[group_rank]) return entry;
    if (match.launch_index == 0 || !match.launched[group_rank]) {
      fail(ErrorKind::system, describe_(group_rank), " announced '", match.request.name, "' twice");
    }
    entry->name_is_reused = true;
    entry = next_of_name(entry);
  }
  const size_t members = joined_.size();
  Match match{.request = Request::decode(encoded), .submitted = std::vector<bool>(members)};
  if (match.request.is_uneven()) match.rows_by_member.resize(members);
  const auto added =
      entries_.insert(entries_.end(), {std::move(match), std::string(encoded), group_rank, 0, now});
  by_name_.emplace(added->match.request.name, added);
  return added;
}

void Matcher::receive(int group_rank, std::string_view encoded, Time now,
                      std::vector<Match>& matches, bool launched) {
  const size_t members = joined_.size();
  const auto entry = entry_for(group_rank, encoded, now);
  Match& match = entry->match;
  if (launched && match.launch_index == 0) {
    match.launch_index = ++launches_ahead_;
    match.launched.resize(members);
    ++unmatched_launches_;
  }
  if (launched) match.launched[group_rank] = true;
  match.submitted[group_rank] = true;
  match.last_group_rank = group_rank;
  ++entry->received;

  const std::optional<Request> own =
      encoded == entry->encoded ? std::nullopt : std::optional(Request::decode(encoded));
  if (const auto difference =
          own && match.problem.empty() ? compare(match.request, *own) : std::nullopt) {
    match.problem = cat("Mismatched ", difference->what, " in '", match.request.name,
                        "': ", describe_(entry->first_group_rank), " has ", difference->first,
                        ", but ", describe_(group_rank), " has ", difference->second);
  }
  for (size_t i = 0; own && match.problem.empty() && i < own->tensors.size(); ++i) {
    if (!own->tensors[i].is_shared) match.request.tensors[i].is_shared = false;
  }
  if (match.request.is_uneven())
    match.rows_by_member[group_rank] = (own ? *own : match.request).own_rows();

  if (match.request.kind != OpKind::join) {
    if (is_complete(*entry)) conclude(entry, matches);
    return;
  }
  joined_[group_rank] = true;
  ++joined_count_;
  for (auto other = entries_.begin(); other != entries_.end();) {
    other = other != entry && is_complete(*other) ? conclude(other, matches) : std::next(other);
  }
  if (joined_count_ == members) {
    conclude(entry, matches);
    joined_.assign(members, false);
    joined_count_ = 0;
  }
}

bool Matcher::is_complete(const Entry& entry) const {
  if (entry.received + joined_count_ < joined_.size()) return false;
  for (size_t group_rank = 0; group_rank < joined_.size(); ++group_rank) {
    if (!entry.match.submitted[group_rank] && !joined_[group_rank]) return false;
  }
  return true;
}

Matcher::EntryRef Matcher::conclude(EntryRef entry, std::vector<Match>& matches) {
  Match& match = entry->match;
  const OpKind kind = match.request.kind;
  if (entry->received < joined_.size() && match.problem.empty() && kind != OpKind::allreduce &&
      kind != OpKind::barrier) {
    const auto absent = std::find(match.submitted.begin(), match.submitted.end(), false);
    match.problem = cat("'", match.request.name, "' cannot run, because ",
                        describe_(static_cast<int>(absent - match.submitted.begin())),
                        " has called join(), during which only allreduce is supported");
  }
  if (entry->received < joined_.size()) {
    for (TensorSpec& tensor : match.request.tensors) tensor.is_shared = false;
  }
  // Entries of one name are complete in their order, so this one is the first.
  by_name_.erase(match.request.name);
  if (const auto next = next_of_name(entry); next != entries_.end()) {
    by_name_.emplace(next->match.request.name, next);
  }
  if (match.launch_index != 0) --unmatched_launches_;
  matches.push_back(std::move(match));
  return entries_.erase(entry);
}

std::vector<Unmatched> Matcher::unmatched_before(Time limit) const {
  std::vector<Unmatched> result;
  for (const Entry& entry : entries_) {
    if (entry.since > limit) break;
    if (entry.match.request.kind == OpKind::join) continue;
    Unmatched& unmatched = result.emplace_back(Unmatched{entry.match.request.name, entry.since});
    for (int i = 0; i < std::ssize(joined_); ++i) {
      if (!entry.match.submitted[i] && !joined_[i]) unmatched.missing.push_back(i);
    }
  }
  return result;
}

std::optional<Matcher::MissedLaunch> Matcher::launch_missed_by(int group_rank) const {
  if (unmatched_launches_ == 0 || joined_[group_rank]) return std::nullopt;
  for (const Entry& entry : entries_) {
    const Match& match = entry.match;
    if (match.launch_index == 0 || match.submitted[group_rank]) continue;
    const auto launcher = std::ranges::find(match.launched, true) - match.launched.begin();
    return MissedLaunch{match.request.name, entry.since, static_cast<int>(launcher)};
  }
  return std::nullopt;
}

Time Matcher::oldest_unmatched() const {
  for (const Entry& entry : entries_) {
    if (entry.match.request.kind != OpKind::join) return entry.since;
  }
  return kNever;
}

}  // namespace hvd
