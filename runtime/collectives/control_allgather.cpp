#include "runtime/collectives/control_allgather.h"

#include <algorithm>

#include "common/wire.h"

namespace hvd {

ControlAllgather::ControlAllgather(ProcessGroup& group)
    : group_(group),
      layout_(group.layout()),
      region_(group.region()),
      gathered_(region_.gathered()) {
  const auto members_of = [&](int first, int nodes) {
    size_t count = 0;
    for (int i = 0; i < nodes; ++i) count += layout_.members[layout_.node_at(first + i)].size();
    return count;
  };
  for (int distance = 1; layout_.is_leader() && distance < layout_.nodes(); distance *= 2) {
    const int nodes = std::min(distance, layout_.nodes() - distance);
    hops_.push_back({distance, members_of(0, nodes), members_of(distance, nodes), {}});
  }
}

bool ControlAllgather::has_begun() {
  for (int local_index = 0; local_index < layout_.local_size(); ++local_index) {
    if (has_posted(local_index)) return true;
  }
  sockets_.clear();
  for (const Hop& hop : hops_) {
    if (!hop.inbox.empty()) return true;
    sockets_.push_back({group_.agreement_link(layout_.node_at(hop.distance)).get(), POLLIN, 0});
  }
  // A closed link counts too: the round will find it, and report it.
  return !sockets_.empty() && ::poll(sockets_.data(), sockets_.size(), 0) > 0;
}

void ControlAllgather::post(size_t length) {
  Mailbox& mailbox = mailbox_at(layout_.local_index);
  mailbox.length = length;
  mailbox.round.store(round_, std::memory_order_release);
  posted_ = true;
  group_.note_processor();
  std::atomic_thread_fence(std::memory_order_seq_cst);

  // The member whose fence is the last finds the node complete.
  if (!local_complete()) {
    // Those that sleep with unmatched operations must hear that a round has begun.
    for (int local_index = local_seen_; local_index < layout_.local_size(); ++local_index) {
      if (!has_posted(local_index)) group_.wake(local_index);
    }
  } else if (layout_.nodes() > 1) {
    group_.wake(0);
  } else {
    for (int local_index = 0; local_index < layout_.local_size(); ++local_index)
      group_.wake(local_index);
  }
}

bool ControlAllgather::local_complete() {
  while (local_seen_ < layout_.local_size() && has_posted(local_seen_)) ++local_seen_;
  return local_seen_ == layout_.local_size();
}

bool ControlAllgather::complete() {
  if (layout_.nodes() == 1) return local_complete();
  std::atomic<uint64_t>& relayed = region_.flags(0).relayed_round;
  if (relayed.load(std::memory_order_acquire) >= round_) return true;
  sockets_.clear();
  if (!layout_.is_leader() || !local_complete() || !relay()) return false;
  relayed.store(round_, std::memory_order_release);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (int local_index = 1; local_index < layout_.local_size(); ++local_index)
    group_.wake(local_index);
  return true;
}

bool ControlAllgather::relay() {
  if (runs_.runs().empty()) {
    for (int local_index = 0; local_index < layout_.local_size(); ++local_index)
      runs_.append(message_at(local_index));
  }
  for (; hop_ < hops_.size(); ++hop_) {
    if (!advance_hop(hops_[hop_])) return false;
  }
  publish_gathered();
  return true;
}

bool ControlAllgather::advance_hop(Hop& hop) {
  const int to = layout_.node_at(-hop.distance);
  const int from = layout_.node_at(hop.distance);
  if (outbox_.empty()) {
    append_with_length(outbox_, [&] { runs_.encode(hop.sent, outbox_); });
  }
  if (sent_ < outbox_.size()) {
    const IoResult io =
        send_some(group_.agreement_link(to), std::string_view(outbox_).substr(sent_));
    check(io, to);
    sent_ += io.bytes;
    if (sent_ < outbox_.size()) sockets_.push_back({group_.agreement_link(to).get(), POLLOUT, 0});
  }
  std::optional<std::string_view> bundle;
  while (!(bundle = first_with_length(hop.inbox))) {
    const IoResult io = receive_some(group_.agreement_link(from), hop.inbox);
    check(io, from);
    if (io.bytes == 0) {
      sockets_.push_back({group_.agreement_link(from).get(), POLLIN, 0});
      return false;
    }
  }
  if (sent_ < outbox_.size()) return false;
  runs_.append_encoded(*bundle, hop.received, region_.mailbox_capacity());
  hop.inbox.erase(0, kLengthBytes + bundle->size());
  outbox_.clear();
  sent_ = 0;
  return true;
}

void ControlAllgather::publish_gathered() {
  *gathered_.all_equal = runs_.runs().size() == 1;
  if (*gathered_.all_equal) return;
  runs_.texts().copy(gathered_.texts, runs_.texts().size());
  auto run = runs_.runs().begin();
  size_t used = 0;
  for (int i = 0; i < layout_.nodes(); ++i) {
    for (const int group_rank : layout_.members[layout_.node_at(i)]) {
      gathered_.by_member[group_rank] = {static_cast<uint32_t>(run->begin),
                                         static_cast<uint32_t>(run->length)};
      if (++used < run->count) continue;
      ++run;
      used = 0;
    }
  }
}

void ControlAllgather::check(const IoResult& io, int node) {
  if (io.error != 0) group_.lost(layout_.members[node][0], io);
}

std::vector<int> ControlAllgather::awaited() const {
  std::vector<int> members;
  for (int local_index = 0; local_index < layout_.local_size(); ++local_index) {
    if (!has_posted(local_index)) members.push_back(layout_.local()[local_index]);
  }
  return members;
}

void ControlAllgather::next_round() {
  ++round_;
  posted_ = false;
  local_seen_ = 0;
  hop_ = 0;
  runs_.clear();
}

}  // namespace hvd
