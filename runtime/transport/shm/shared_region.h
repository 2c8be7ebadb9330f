#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/base/descriptor.h"
#include "runtime/base/settings.h"
#include "runtime/base/types.h"
#include "runtime/transport/layout.h"

namespace hvd {

static_assert(std::atomic<uint64_t>::is_always_lock_free, "atomics are shared between processes");

// One local rank's flags, each on its own line.
//
// Plain data passes between ranks only through `barriers`, `relayed_round` and Mailbox::round: each
// has one writer, only grows, and is stored with release and loaded with acquire. That covers a
// buffer's reuse too, since its readers pass one of them before it is written again. Fences order
// no data; they only keep a wake-up from being lost (see LocalPeers::wake). `barrier_value` and the
// resetting of `chunks_taken` are ordered by a barrier. `processor` and `on_network` are hints.
struct RankFlags {
  enum Sleep : uint32_t { awake, on_futex, on_poll };

  alignas(kLineBytes) std::atomic<uint32_t> sleep;
  std::atomic<int> processor;  // One more than the one that it last ran on, or 0.
  // The local barriers that the rank has reached.
  alignas(kLineBytes) std::atomic<uint64_t> barriers;
  std::atomic<bool> barrier_value;  // For LocalPeers::barrier_and.
  // Any rank counts here the chunks that it takes of this rank's part in allreduce_direct.
  alignas(kLineBytes) std::atomic<uint64_t> chunks_taken;
  // The last sequence number that the rank finished. Others read this only after its death.
  alignas(kLineBytes) std::atomic<uint64_t> sequence;
  // The rank is in a transfer with another node, and so is not itself what others wait for.
  alignas(kLineBytes) std::atomic<bool> on_network;
  // Only the leader sets this, to the latest round whose GatheredMessages are complete.
  alignas(kLineBytes) std::atomic<uint64_t> relayed_round;
};

// One member's message in a round. A short message shares the line of the flag that announces it.
struct Mailbox {
  std::atomic<uint64_t> round;
  uint64_t length;

  char* data() { return reinterpret_cast<char*>(this + 1); }
};

// All members' messages in a round, as a leader has gathered them from the other nodes. It is
// written again only after every local member has posted the next round.
struct GatheredMessages {
  struct Location {
    uint32_t begin, length;  // In `texts`.
  };

  bool* all_equal;  // If so, the rest is not written.
  Location* by_member;
  char* texts;
};

// The memory that a process group's ranks share on one node: their flags, two mailboxes each, the
// gathered messages, and the staging buffers. Its size does not depend on any tensor's. It is a
// memfd, which is outside /dev/shm's limit, takes room only where written, and leaves nothing
// behind.
class SharedRegion {
 public:
  // The leader creates the memory, zeroed, and every rank maps it.
  static Descriptor create(const Layout& layout, const Settings& settings);
  SharedRegion(const Descriptor& memory, const Layout& layout, const Settings& settings);
  SharedRegion(const SharedRegion&) = delete;
  SharedRegion& operator=(const SharedRegion&) = delete;
  ~SharedRegion();

  [[nodiscard]] RankFlags& flags(int local_index) const {
    return reinterpret_cast<RankFlags*>(base_)[local_index];
  }
  [[nodiscard]] Mailbox& mailbox(int local_index, uint64_t round) const {
    const size_t index = static_cast<size_t>(local_index) * 2 + round % 2;
    return *reinterpret_cast<Mailbox*>(base_ + offsets_.mailboxes + index * offsets_.mailbox_bytes);
  }
  // The capacity is the same on every node.
  [[nodiscard]] size_t mailbox_capacity() const { return offsets_.mailbox_bytes - sizeof(Mailbox); }
  // This exists only where there are several nodes.
  [[nodiscard]] GatheredMessages gathered() const {
    return {reinterpret_cast<bool*>(base_ + offsets_.gathered),
            reinterpret_cast<GatheredMessages::Location*>(base_ + offsets_.gathered + kLineBytes),
            reinterpret_cast<char*>(base_ + offsets_.texts)};
  }
  // The staging buffer holds 2 * (local size + 1) chunks of the largest size.
  [[nodiscard]] std::byte* staging() const { return base_ + offsets_.staging; }
  // This buffer is for data that crosses the network, and is claimed together with the other.
  [[nodiscard]] std::span<std::byte> network_staging() const {
    return {base_ + offsets_.network_staging, base_ + offsets_.total};
  }

 private:
  struct Offsets {
    Offsets(const Layout& layout, const Settings& settings);
    size_t mailbox_bytes, mailboxes, gathered, texts, staging, network_staging, total;
  };

  Offsets offsets_;
  std::byte* base_;
};

}  // namespace hvd
