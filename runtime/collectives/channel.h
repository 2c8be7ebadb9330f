#pragma once

#include "runtime/collectives/node_tree.h"
#include "runtime/collectives/scatter_gather_list.h"
#include "runtime/kernels/reducer.h"
#include "runtime/transport/peers.h"

namespace hvd {

// One rank's part in reducing a stream of chunks along the node tree, with the ranks that have its
// local index on the other nodes.
//
// A chunk goes through a fixed list of exchanges, each with one peer, and takes two pipeline steps
// for each. So while one step's data is being combined, the next step's is on the wire.
class Channel {
 public:
  // The costs are for P leaves and N bytes. A pair's leaf also sends its partner the result.
  enum class Pattern {
    recursive_doubling,  // log2(P) exchanges of N bytes.
    recursive_halving,   // log2(P) exchanges, under N bytes in all. Each leaf gets its segment.
    rabenseifner,        // Halving and then doubling, after which all have everything.
  };

  // Wire elements, which are read from the pieces' inputs and reduced in their outputs. If the
  // reducer keeps the elements' width, the result has been through Reducer::store.
  struct Chunk {
    SgList data;
    std::vector<size_t> cuts;  // Where each leaf's segment begins, and the last one ends.
  };

  explicit Channel(Peers& peers) : peers_(peers) {}

  // Returns how many steps after its start a chunk is complete, which is the same on all nodes.
  static size_t pipeline_depth(const NodeTree& tree, Pattern pattern);

  void open(const Reducer& reducer, Pattern pattern, size_t chunks);
  // Call for each step in turn, until the last chunk is complete.
  void begin_step(size_t step);
  // Then, while there are any, fill and start the chunk that has the step's number.
  Chunk& chunk(size_t index) { return chunks_[index % chunks_.size()]; }
  void start(size_t index) { post(0, index); }

 private:
  struct Exchange {
    int peer = -1;        // It is -1 if this node takes no part.
    Range send, receive;  // In segments.
    bool merges = false;
    bool mine_first = false;
    bool is_first = false;  // It reads the inputs.
    bool completes = false;
    int level = -1;  // In the tree of leaves.
  };

  void plan(Pattern pattern);
  void post(size_t exchange, size_t index);
  void merge(size_t exchange, size_t index);
  std::vector<std::byte>& scratch(size_t exchange, size_t index) {
    return scratch_[2 * exchange + index % 2];
  }

  Peers& peers_;
  const Reducer* reducer_ = nullptr;
  size_t chunk_count_ = 0;
  std::vector<Exchange> exchanges_;
  std::vector<Chunk> chunks_;
  std::vector<std::vector<std::byte>> scratch_;
};

}  // namespace hvd
