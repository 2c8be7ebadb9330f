#include "runtime/transport/remote_peers.h"

#include <climits>

namespace hvd {
namespace {

// A sleeper is woken for this much, not for each packet, where it shares a core with computation.
constexpr uint64_t kLowWaterBytes = 128 << 10;

}  // namespace

void RemotePeers::Queue::push(const std::byte* data, size_t bytes) {
  parts.erase(parts.begin(), parts.begin() + static_cast<long>(std::exchange(first_part, 0)));
  parts.push_back({const_cast<std::byte*>(data), bytes});
  queued += bytes;
}

std::span<const iovec> RemotePeers::Queue::waiting() const {
  return std::span(parts).subspan(first_part, std::min<size_t>(parts.size() - first_part, IOV_MAX));
}

void RemotePeers::Queue::drop(size_t bytes) {
  io += bytes;
  while (bytes > 0) {
    iovec& part = parts[first_part];
    const size_t taken = std::min(bytes, part.iov_len);
    part = {static_cast<char*>(part.iov_base) + taken, part.iov_len - taken};
    bytes -= taken;
    if (part.iov_len == 0) ++first_part;
  }
}

void RemotePeers::open(std::span<const int> members) {
  links_.clear();
  for (const int group_rank : members) links_.push_back({group_rank});
  // Earlier members first: those links are dialled, and the others may have to be waited for.
  std::ranges::sort(links_, {}, &Link::group_rank);
  links_.erase(std::ranges::unique(links_, {}, &Link::group_rank).begin(), links_.end());
  group_.set_on_network(true);
  for (Link& link : links_) link.socket = &group_.data_link(link.group_rank, lifetime_);
  group_.set_on_network(false);
}

RemotePeers::Link& RemotePeers::link_to(int group_rank) {
  return *std::ranges::lower_bound(links_, group_rank, {}, &Link::group_rank);
}

void RemotePeers::send(int group_rank, const std::byte* data, size_t bytes) {
  if (bytes > 0) link_to(group_rank).out.push(data, bytes);
}

void RemotePeers::receive(int group_rank, std::byte* data, size_t bytes) {
  if (bytes > 0) link_to(group_rank).in.push(data, bytes);
}

bool RemotePeers::pump() {
  size_t bytes = 0;
  for (Link& link : links_) {
    const auto account = [&](Queue& queue, const IoResult& io) {
      if (io.error != 0) group_.lost(link.group_rank, io);
      queue.drop(io.bytes);
      bytes += io.bytes;
    };
    if (link.out.io < link.out.queued) {
      account(link.out, send_some(*link.socket, link.out.waiting()));
    }
    // What is not due yet can wait in the kernel, and is then still in cache when it is needed.
    if (link.in.io < link.in.due) {
      account(link.in, receive_some(*link.socket, link.in.waiting()));
    }
  }
  return bytes > 0;
}

bool RemotePeers::has_caught_up() const {
  return std::ranges::all_of(links_, [](const Link& link) {
    return link.out.io >= link.out.due && link.in.io >= link.in.due;
  });
}

void RemotePeers::finish_previous_step() {
  for (Link& link : links_) {
    for (Queue* queue : {&link.out, &link.in}) {
      queue->due = std::exchange(queue->beat_start, queue->queued);
    }
  }
  group_.set_on_network(true);
  const auto move_some = [this] { return pump(); };
  while (!has_caught_up()) {
    if (pump() || group_.spin_on_network(move_some)) continue;
    const Time since = Clock::now();
    do {
      sleep(since);
    } while (!pump());
  }
  group_.set_on_network(false);
}

void RemotePeers::finish() {
  for (Link& link : links_) {
    for (Queue* queue : {&link.out, &link.in}) queue->beat_start = queue->queued;
  }
  finish_previous_step();
}

void RemotePeers::swap(int to, std::span<const std::byte> outgoing, int from,
                       std::span<std::byte> incoming) {
  const std::array ends{to, from};
  open({ends.begin() + (outgoing.empty() ? 1 : 0), ends.end() - (incoming.empty() ? 1 : 0)});
  send(to, outgoing.data(), outgoing.size());
  receive(from, incoming.data(), incoming.size());
  finish();
}

void RemotePeers::sleep(Time since) {
  std::vector<pollfd> sockets;
  for (const Link& link : links_) {
    if (link.out.io < link.out.queued) sockets.push_back({link.socket->get(), POLLOUT, 0});
    if (link.in.io >= link.in.due) continue;
    set_receive_low_water(*link.socket, std::min(link.in.due - link.in.io, kLowWaterBytes));
    sockets.push_back({link.socket->get(), POLLIN, 0});
  }
  group_.wait_for_sockets(std::move(sockets), since);
}

}  // namespace hvd
