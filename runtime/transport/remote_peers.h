#pragma once

#include <array>
#include <span>
#include <vector>

#include "runtime/transport/process_group.h"

namespace hvd {

// Moves bytes to and from several members of other nodes at once. Transfers are queued in beats,
// and a beat's can stay under way while the caller computes, which is what keeps a link busy. The
// two ends of a link must queue the same bytes in the same order and the same beats.
class RemotePeers {
 public:
  explicit RemotePeers(ProcessGroup& group,
                       ProcessGroup::Lifetime lifetime = ProcessGroup::Lifetime::persistent)
      : group_(group), lifetime_(lifetime) {}

  // Names the members of the transfers that follow, and connects to them. They must do the same.
  void open(std::span<const int> members);

  // The memory is in use until its beat has been finished.
  void send(int group_rank, const std::byte* data, size_t bytes);
  void receive(int group_rank, std::byte* data, size_t bytes);

  // Moves what can be moved without waiting, and says whether anything was.
  bool pump();
  // Ends this beat, and waits for all the earlier ones.
  void finish_previous_step();
  // Waits for everything.
  void finish();

  // All of that at once, for one transfer each way. An empty one needs no link.
  void swap(int to, std::span<const std::byte> outgoing, int from, std::span<std::byte> incoming);

 private:
  // One direction of a link. Its positions count bytes.
  struct Queue {
    std::vector<iovec> parts;
    size_t first_part = 0;
    uint64_t io = 0;
    uint64_t due = 0;         // The end of the beats that are waited for.
    uint64_t beat_start = 0;  // Of the present beat.
    uint64_t queued = 0;

    void push(const std::byte* data, size_t bytes);
    [[nodiscard]] std::span<const iovec> waiting() const;
    void drop(size_t bytes);
  };
  struct Link {
    int group_rank = 0;
    const Descriptor* socket = nullptr;
    Queue out, in;
  };

  Link& link_to(int group_rank);
  [[nodiscard]] bool has_caught_up() const;
  void sleep(Time since);

  ProcessGroup& group_;
  ProcessGroup::Lifetime lifetime_;
  std::vector<Link> links_;  // By ascending member.
};

}  // namespace hvd
