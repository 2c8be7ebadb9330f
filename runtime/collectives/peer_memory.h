#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/base/shared_block.h"
#include "runtime/collectives/scatter_gather_list.h"
#include "runtime/transport/peers.h"

namespace hvd {

// A tensor that lies in a shared block.
struct SharedTensor {
  std::shared_ptr<SharedBlock> block;
  std::byte* data;
  size_t count;
};

// The shared blocks of a node's ranks, as this one has mapped them. A block is distributed when it
// is first used. Its owner numbers it, and gives the number to another once the block is freed.
class PeerMemory {
 public:
  explicit PeerMemory(Peers& peers) : peers_(peers), mappings_(peers.layout.local().size()) {}

  // Returns every local rank's tensors by local index, or nothing on all of them if any cannot map
  // a block. It is collective within the node, and includes a barrier.
  std::vector<SgList> locate(std::span<const SharedTensor> mine, size_t element_bytes);

 private:
  struct Location;
  struct Offered {
    std::weak_ptr<SharedBlock> block;
    bool refused = false;
  };
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* memory) const;
  };
  using Mapping = std::unique_ptr<std::byte, Unmap>;

  Location location_of(const SharedTensor& tensor);
  bool distribute(size_t owner, size_t number, const SharedBlock* block);
  static Mapping map(const Descriptor& file);

  Peers& peers_;
  std::vector<Offered> offered_;                // By number.
  std::vector<std::vector<Mapping>> mappings_;  // By local index and number.
};

}  // namespace hvd
