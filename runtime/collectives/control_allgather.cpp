#include "runtime/collectives/control_allgather.h"

#include <algorithm>

#include "common/wire.h"

namespace hvd {

Board::Board(Team& team)
    : team_(team), layout_(team.layout()), segment_(team.segment()), digest_(segment_.digest()) {
  const auto members_of = [&](int first, int nodes) {
    size_t count = 0;
    for (int i = 0; i < nodes; ++i) count += layout_.members[layout_.node_at(first + i)].size();
    return count;
  };
  for (int distance = 1; layout_.i_lead() && distance < layout_.nodes(); distance *= 2) {
    const int nodes = std::min(distance, layout_.nodes() - distance);
    hops_.push_back({distance, members_of(0, nodes), members_of(distance, nodes), {}});
  }
}

bool Board::begun() {
  for (int place = 0; place < layout_.local_size(); ++place) {
    if (has_posted(place)) return true;
  }
  sockets_.clear();
  for (const Hop& hop : hops_) {
    if (!hop.inbox.empty()) return true;
    sockets_.push_back({team_.agreement_link(layout_.node_at(hop.distance)).get(), POLLIN, 0});
  }
  // A closed link counts too: the round will find it, and report it.
  return !sockets_.empty() && ::poll(sockets_.data(), sockets_.size(), 0) > 0;
}

void Board::post(size_t length) {
  Cell& cell = cell_at(layout_.my_place);
  cell.length = length;
  cell.round.store(round_, std::memory_order_release);
  posted_ = true;
  team_.note_processor();
  std::atomic_thread_fence(std::memory_order_seq_cst);

  // The member whose fence is the last finds the node complete.
  if (!local_complete()) {
    // Those that sleep with unmatched operations must hear that a round has begun.
    for (int place = local_seen_; place < layout_.local_size(); ++place) {
      if (!has_posted(place)) team_.wake(place);
    }
  } else if (layout_.nodes() > 1) {
    team_.wake(0);
  } else {
    for (int place = 0; place < layout_.local_size(); ++place) team_.wake(place);
  }
}

bool Board::local_complete() {
  while (local_seen_ < layout_.local_size() && has_posted(local_seen_)) ++local_seen_;
  return local_seen_ == layout_.local_size();
}

bool Board::complete() {
  if (layout_.nodes() == 1) return local_complete();
  std::atomic<uint64_t>& relayed = segment_.seat(0).relayed_round;
  if (relayed.load(std::memory_order_acquire) >= round_) return true;
  sockets_.clear();
  if (!layout_.i_lead() || !local_complete() || !relay()) return false;
  relayed.store(round_, std::memory_order_release);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (int place = 1; place < layout_.local_size(); ++place) team_.wake(place);
  return true;
}

bool Board::relay() {
  if (gathered_.runs().empty()) {
    for (int place = 0; place < layout_.local_size(); ++place) gathered_.append(message_at(place));
  }
  for (; hop_ < hops_.size(); ++hop_) {
    if (!advance_hop(hops_[hop_])) return false;
  }
  write_digest();
  return true;
}

bool Board::advance_hop(Hop& hop) {
  const int to = layout_.node_at(-hop.distance);
  const int from = layout_.node_at(hop.distance);
  if (outbox_.empty()) {
    append_with_length(outbox_, [&] { gathered_.encode(hop.sent, outbox_); });
  }
  if (sent_ < outbox_.size()) {
    const Moved moved =
        send_some(team_.agreement_link(to), std::string_view(outbox_).substr(sent_));
    check(moved, to);
    sent_ += moved.bytes;
    if (sent_ < outbox_.size()) sockets_.push_back({team_.agreement_link(to).get(), POLLOUT, 0});
  }
  std::optional<std::string_view> bundle;
  while (!(bundle = first_with_length(hop.inbox))) {
    const Moved moved = receive_some(team_.agreement_link(from), hop.inbox);
    check(moved, from);
    if (moved.bytes == 0) {
      sockets_.push_back({team_.agreement_link(from).get(), POLLIN, 0});
      return false;
    }
  }
  if (sent_ < outbox_.size()) return false;
  gathered_.append_encoded(*bundle, hop.received, segment_.cell_capacity());
  hop.inbox.erase(0, kLengthBytes + bundle->size());
  outbox_.clear();
  sent_ = 0;
  return true;
}

void Board::write_digest() {
  *digest_.all_alike = gathered_.runs().size() == 1;
  if (*digest_.all_alike) return;
  gathered_.texts().copy(digest_.texts, gathered_.texts().size());
  auto run = gathered_.runs().begin();
  size_t used = 0;
  for (int i = 0; i < layout_.nodes(); ++i) {
    for (const int member : layout_.members[layout_.node_at(i)]) {
      digest_.by_member[member] = {static_cast<uint32_t>(run->begin),
                                   static_cast<uint32_t>(run->length)};
      if (++used < run->count) continue;
      ++run;
      used = 0;
    }
  }
}

void Board::check(const Moved& moved, int node) {
  if (moved.error != 0) team_.lost(layout_.members[node][0], moved);
}

std::vector<int> Board::awaited() const {
  std::vector<int> members;
  for (int place = 0; place < layout_.local_size(); ++place) {
    if (!has_posted(place)) members.push_back(layout_.local()[place]);
  }
  return members;
}

void Board::next_round() {
  ++round_;
  posted_ = false;
  local_seen_ = 0;
  hop_ = 0;
  gathered_.clear();
}

}  // namespace hvd
