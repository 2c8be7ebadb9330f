#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/collectives/message_runs.h"
#include "runtime/transport/process_group.h"

namespace hvd {

// The exchange on which agreement rests: in each round every member posts one short message and
// then reads everyone's. Nothing here blocks except wait(), so a round may be begun by one driver
// and finished by another.
//
// Members post in their cells of the node's shared memory. Once a node's are all there, its leader
// swaps them with the other leaders in ceil(log2(nodes)) hops, and writes the digest. In hop k it
// passes what it has gathered to the node 2^k before it. Equal messages are merged on the way, so a
// round in which all say the same costs a node the same in a team of any size, but for the hops.
//
// Rounds alternate between two cells. A member can post round r + 2 only after all have posted
// r + 1, which they do only after they have finished with r.
class Board {
 public:
  explicit Board(Team& team);

  [[nodiscard]] uint64_t round() const { return round_; }
  [[nodiscard]] bool posted() const { return posted_; }

  // Before posting: whether another member has begun the round.
  bool begun();
  [[nodiscard]] std::span<char> draft() const {
    return {cell_at(layout_.my_place).data(), segment_.cell_capacity()};
  }
  void post(size_t length);

  // After posting: moves the round on, and says whether all messages can be read.
  bool complete();
  [[nodiscard]] std::string_view message(int member) const {
    if (layout_.nodes() == 1) return message_at(member);
    if (*digest_.all_alike) return message_at(layout_.my_place);
    const Digest::Place place = digest_.by_member[member];
    return {digest_.texts + place.begin, place.length};
  }
  // If true, nobody needs to compare them.
  [[nodiscard]] bool known_alike() const { return layout_.nodes() > 1 && *digest_.all_alike; }
  // The local members that have not posted.
  [[nodiscard]] std::vector<int> awaited() const;
  void next_round();

  // `ready` should call begun() or complete(), whichever applies.
  template <typename Ready>
  bool wait(Ready ready, bool spin, Time deadline) {
    return team_.await(ready, spin, deadline, hops_.empty() ? nullptr : &sockets_);
  }

 private:
  struct Hop {
    int distance;
    size_t sent, received;  // How many members' messages travel.
    std::string inbox;
  };

  [[nodiscard]] Cell& cell_at(int place) const { return segment_.cell(place, round_); }
  [[nodiscard]] std::string_view message_at(int place) const {
    Cell& cell = cell_at(place);
    return {cell.data(), cell.length};
  }
  [[nodiscard]] bool has_posted(int place) const {
    return cell_at(place).round.load(std::memory_order_acquire) == round_;
  }
  bool local_complete();
  bool relay();
  bool advance_hop(Hop& hop);
  void write_digest();
  void check(const Moved& moved, int node);

  Team& team_;
  const Layout& layout_;
  const Segment& segment_;
  const Digest digest_;
  uint64_t round_ = 1;
  bool posted_ = false;
  int local_seen_ = 0;

  // A leader's progress through the hops.
  std::vector<Hop> hops_;
  size_t hop_ = 0;
  MessageRuns gathered_;  // Of my node and those after it, in that order.
  std::string outbox_;
  size_t sent_ = 0;
  std::vector<pollfd> sockets_;  // What the last look found itself waiting for.
};

}  // namespace hvd
