#include "runtime/transport/remote_peers.h"

#include <climits>

namespace hvd {
namespace {

// A sleeper is woken for this much, not for each packet, where it shares a core with computation.
constexpr uint64_t kBytesPerWakeUp = 128 << 10;

}  // namespace

void Conveyor::Queue::push(const std::byte* data, size_t bytes) {
  parts.erase(parts.begin(), parts.begin() + static_cast<long>(std::exchange(first_part, 0)));
  parts.push_back({const_cast<std::byte*>(data), bytes});
  queued += bytes;
}

std::span<const iovec> Conveyor::Queue::waiting() const {
  return std::span(parts).subspan(first_part, std::min<size_t>(parts.size() - first_part, IOV_MAX));
}

void Conveyor::Queue::drop(size_t bytes) {
  moved += bytes;
  while (bytes > 0) {
    iovec& part = parts[first_part];
    const size_t taken = std::min(bytes, part.iov_len);
    part = {static_cast<char*>(part.iov_base) + taken, part.iov_len - taken};
    bytes -= taken;
    if (part.iov_len == 0) ++first_part;
  }
}

void Conveyor::open(std::span<const int> members) {
  links_.clear();
  for (const int member : members) links_.push_back({member});
  // Earlier members first: those links are dialled, and the others may have to be waited for.
  std::ranges::sort(links_, {}, &Link::member);
  links_.erase(std::ranges::unique(links_, {}, &Link::member).begin(), links_.end());
  team_.set_on_network(true);
  for (Link& link : links_) link.socket = &team_.data_link(link.member, tenure_);
  team_.set_on_network(false);
}

Conveyor::Link& Conveyor::link_to(int member) {
  return *std::ranges::lower_bound(links_, member, {}, &Link::member);
}

void Conveyor::send(int member, const std::byte* data, size_t bytes) {
  if (bytes > 0) link_to(member).out.push(data, bytes);
}

void Conveyor::receive(int member, std::byte* data, size_t bytes) {
  if (bytes > 0) link_to(member).in.push(data, bytes);
}

bool Conveyor::pump() {
  size_t bytes = 0;
  for (Link& link : links_) {
    const auto account = [&](Queue& queue, const Moved& moved) {
      if (moved.error != 0) team_.lost(link.member, moved);
      queue.drop(moved.bytes);
      bytes += moved.bytes;
    };
    if (link.out.moved < link.out.queued) {
      account(link.out, send_some(*link.socket, link.out.waiting()));
    }
    // What is not due yet can wait in the kernel, and is then still in cache when it is needed.
    if (link.in.moved < link.in.due) {
      account(link.in, receive_some(*link.socket, link.in.waiting()));
    }
  }
  return bytes > 0;
}

bool Conveyor::has_caught_up() const {
  return std::ranges::all_of(links_, [](const Link& link) {
    return link.out.moved >= link.out.due && link.in.moved >= link.in.due;
  });
}

void Conveyor::finish_previous_beat() {
  for (Link& link : links_) {
    for (Queue* queue : {&link.out, &link.in}) {
      queue->due = std::exchange(queue->beat_start, queue->queued);
    }
  }
  team_.set_on_network(true);
  const auto move_some = [this] { return pump(); };
  while (!has_caught_up()) {
    if (pump() || team_.spin_on_network(move_some)) continue;
    const Time since = Clock::now();
    do {
      sleep(since);
    } while (!pump());
  }
  team_.set_on_network(false);
}

void Conveyor::finish() {
  for (Link& link : links_) {
    for (Queue* queue : {&link.out, &link.in}) queue->beat_start = queue->queued;
  }
  finish_previous_beat();
}

void Conveyor::swap(int to, std::span<const std::byte> outgoing, int from,
                    std::span<std::byte> incoming) {
  const std::array ends{to, from};
  open({ends.begin() + (outgoing.empty() ? 1 : 0), ends.end() - (incoming.empty() ? 1 : 0)});
  send(to, outgoing.data(), outgoing.size());
  receive(from, incoming.data(), incoming.size());
  finish();
}

void Conveyor::sleep(Time since) {
  std::vector<pollfd> sockets;
  for (const Link& link : links_) {
    if (link.out.moved < link.out.queued) sockets.push_back({link.socket->get(), POLLOUT, 0});
    if (link.in.moved >= link.in.due) continue;
    set_wake_up_bytes(*link.socket, std::min(link.in.due - link.in.moved, kBytesPerWakeUp));
    sockets.push_back({link.socket->get(), POLLIN, 0});
  }
  team_.wait_for_sockets(std::move(sockets), since);
}

}  // namespace hvd
