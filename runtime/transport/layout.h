#pragma once

#include <map>
#include <vector>

#include "runtime/transport/peer_table.h"

namespace hvd {

// Where a team's members are. A member is an index into the team's sorted ranks. Nodes are numbered
// by their first members, which are their leaders.
struct Layout {
  std::vector<int> ranks;                 // By member.
  std::vector<int> node_of;               // By member.
  std::vector<std::vector<int>> members;  // By node, ascending.
  int me = 0;
  int my_node = 0;
  int my_place = 0;  // My index among local().

  Layout(const Directory& directory, std::vector<int> sorted_ranks)
      : ranks(std::move(sorted_ranks)) {
    std::map<int, int> renumbered;
    for (int member = 0; member < size(); ++member) {
      const int known_as = directory.contacts[ranks[member]].node;
      const int node = renumbered.emplace(known_as, nodes()).first->second;
      if (node == nodes()) members.emplace_back();
      if (ranks[member] == directory.rank) {
        me = member;
        my_node = node;
        my_place = static_cast<int>(members[node].size());
      }
      node_of.push_back(node);
      members[node].push_back(member);
    }
  }

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }
  [[nodiscard]] int nodes() const { return static_cast<int>(members.size()); }
  [[nodiscard]] const std::vector<int>& local() const { return members[my_node]; }
  [[nodiscard]] int local_size() const { return static_cast<int>(local().size()); }
  [[nodiscard]] bool i_lead() const { return my_place == 0; }
  // The node `offset` places after mine, cyclically; |offset| is at most nodes().
  [[nodiscard]] int node_at(int offset) const { return (my_node + offset + nodes()) % nodes(); }
};

}  // namespace hvd
