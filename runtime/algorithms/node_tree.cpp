#include "runtime/algorithms/node_tree.h"

#include <array>

namespace hvd {
namespace {

// Up to here the extra exchanges of halving cost more than the bytes that they save.
constexpr size_t kExchangeAllBytes = size_t{32} << 10;

struct Tree {
  explicit Tree(size_t nodes) : seats(std::bit_floor(nodes)), pairs(nodes - seats) {}
  [[nodiscard]] size_t node_in(size_t seat) const { return seat < pairs ? 2 * seat : seat + pairs; }
  [[nodiscard]] size_t seat_of(size_t node) const {
    return node < 2 * pairs ? node / 2 : node - pairs;
  }

  size_t seats;
  size_t pairs;
};

void combine_two(const Reducer& reducer, std::byte* result, const std::byte* left,
                 const std::byte* right, size_t count) {
  reducer.combine(result, nullptr, std::array{left, right}, count);
}

// One rank's moves against the rank in its place on another node.
class Lane {
 public:
  Lane(Team& team, const Reducer& reducer, std::byte* data, std::byte* scratch)
      : team_(team), reducer_(reducer), data_(data), scratch_(scratch) {}

  // Sends one range, and overwrites another with the peer's.
  void swap(size_t node, Share give, Share take) { transfer(node, give, at(take), take.size()); }

  // Sends one range, and combines another with the peer's.
  void merge(size_t node, Share give, Share keep) {
    transfer(node, give, scratch_, keep.size());
    const bool mine_first = static_cast<size_t>(team_.layout().my_node) < node;
    combine_two(reducer_, at(keep), mine_first ? at(keep) : scratch_,
                mine_first ? scratch_ : at(keep), keep.size());
  }

 private:
  std::byte* at(Share range) { return data_ + range.begin * reducer_.wire_bytes(); }

  void transfer(size_t node, Share give, std::byte* into, size_t count) {
    const int peer = team_.layout().members[node][team_.layout().my_place];
    iovec outgoing{at(give), give.size() * reducer_.wire_bytes()};
    iovec incoming{into, count * reducer_.wire_bytes()};
    team_.transfer(peer, {&outgoing, 1}, peer, {&incoming, 1});
  }

  Team& team_;
  const Reducer& reducer_;
  std::byte* data_;
  std::byte* scratch_;
};

// Reduces `range` among the seats that differ from this one in `bit` and above.
void reduce_among_seats(Lane& lane, const Tree& tree, size_t seat, size_t bit, Share range,
                        size_t exchange_all_count) {
  if (bit >= tree.seats) return;
  const size_t partner = tree.node_in(seat ^ bit);
  if (range.size() <= exchange_all_count) {
    lane.merge(partner, range, range);
    return reduce_among_seats(lane, tree, seat, bit * 2, range, exchange_all_count);
  }
  const size_t middle = range.begin + range.size() / 2;
  Share keep{range.begin, middle};
  Share give{middle, range.end};
  if ((seat & bit) != 0) std::swap(keep, give);
  lane.merge(partner, give, keep);
  reduce_among_seats(lane, tree, seat, bit * 2, keep, 0);
  lane.swap(partner, keep, give);
}

}  // namespace

void reduce_across_nodes(Team& team, const Reducer& reducer, std::byte* data, size_t count,
                         std::vector<std::byte>& scratch) {
  if (scratch.size() < count * reducer.wire_bytes()) scratch.resize(count * reducer.wire_bytes());
  const Tree tree(team.layout().members.size());
  const auto node = static_cast<size_t>(team.layout().my_node);
  const bool paired = node < 2 * tree.pairs;
  const Share all{0, count};
  Lane lane(team, reducer, data, scratch.data());
  if (paired && node % 2 == 1) {
    lane.swap(node - 1, all, {});
    lane.swap(node - 1, {}, all);
    return;
  }
  if (paired) lane.merge(node + 1, {}, all);
  // Between two seats halving saves no bytes.
  const size_t exchange_all = tree.seats == 2 ? count : kExchangeAllBytes / reducer.wire_bytes();
  reduce_among_seats(lane, tree, tree.seat_of(node), 1, all, exchange_all);
  if (paired) lane.swap(node + 1, all, {});
}

void reduce_like_nodes(const Reducer& reducer, std::span<std::byte* const> by_node, size_t count) {
  const Tree tree(by_node.size());
  const auto absorb = [&](size_t left, size_t right) {
    combine_two(reducer, by_node[left], by_node[left], by_node[right], count);
  };
  for (size_t pair = 0; pair < tree.pairs; ++pair) absorb(2 * pair, 2 * pair + 1);
  for (size_t bit = 1; bit < tree.seats; bit *= 2) {
    for (size_t seat = 0; seat < tree.seats; seat += 2 * bit) {
      absorb(tree.node_in(seat), tree.node_in(seat + bit));
    }
  }
}

}  // namespace hvd
