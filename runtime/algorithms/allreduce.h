#pragma once

#include <span>
#include <vector>

#include "runtime/algorithms/pieces.h"
#include "runtime/kernels/reducer.h"
#include "runtime/transport/team.h"

namespace hvd {

// Every element is summed in one order, fixed by the placement: a node's members from first to
// last, then the nodes as in node_tree.h. So results depend neither on how tensors were fused nor
// on which of the two methods below ran.
class Allreduce {
 public:
  explicit Allreduce(Team& team) : team_(team) {}

  [[nodiscard]] Reducer reducer_for(const Formula& formula) const {
    return {formula, team_.layout().ranks.size(), team_.layout().nodes() == 1};
  }

  // Collective.
  void run(const Formula& formula, const Pieces& data);

  // For payloads that came with a round's messages: reduces every member's `count` loaded elements.
  void run_locally(const Reducer& reducer, std::span<const std::byte* const> by_member,
                   std::byte* output, size_t count);

 private:
  Team& team_;
  std::vector<std::byte> scratch_;
  std::vector<const std::byte*> sources_;
};

}  // namespace hvd
