#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "runtime/transport/peer_table.h"

namespace hvd {

// Where a process group's members are. A group rank is an index into the group's sorted ranks.
// Nodes are numbered by their first members, which are their leaders.
struct Layout {
  std::vector<int> ranks;                 // By group rank.
  std::vector<int> node_of;               // By group rank.
  std::vector<std::vector<int>> members;  // The group ranks on each node, ascending.
  // Where this process is.
  int group_rank = 0;
  int node = 0;
  int local_index = 0;  // In local().

  Layout(const PeerTable& peer_table, std::vector<int> sorted_ranks)
      : ranks(std::move(sorted_ranks)) {
    std::map<int, int> renumbered;
    for (int i = 0; i < size(); ++i) {
      const int its_node =
          renumbered.emplace(peer_table.by_rank[ranks[i]].node, nodes()).first->second;
      if (its_node == nodes()) members.emplace_back();
      if (ranks[i] == peer_table.rank) {
        group_rank = i;
        node = its_node;
        local_index = static_cast<int>(members[node].size());
      }
      node_of.push_back(its_node);
      members[its_node].push_back(i);
    }
  }

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }
  [[nodiscard]] int nodes() const { return static_cast<int>(members.size()); }
  [[nodiscard]] const std::vector<int>& local() const { return members[node]; }
  [[nodiscard]] int local_size() const { return static_cast<int>(local().size()); }
  [[nodiscard]] int local_index_of(int local_group_rank) const {
    return static_cast<int>(std::ranges::lower_bound(local(), local_group_rank) - local().begin());
  }
  [[nodiscard]] bool is_leader() const { return local_index == 0; }
  // Returns the node `offset` after this one, cyclically. |offset| is at most nodes().
  [[nodiscard]] int node_at(int offset) const { return (node + offset + nodes()) % nodes(); }
};

}  // namespace hvd
