#pragma once

#include "runtime/collectives/node_tree.h"
#include "runtime/collectives/scatter_gather_list.h"
#include "runtime/transport/peers.h"

namespace hvd {

// One rank's part in reducing a stream of parcels with the ranks that have its place on the other
// nodes, along the node tree.
//
// A parcel goes through a fixed list of steps, each an exchange with one peer, and takes two beats
// for each. So while one beat's data is being combined, the next beat's is on the wire.
class Channel {
 public:
  // With P seats, and N bytes. A node that stands in for a neighbour also sends it the result.
  enum class Pattern {
    recursive_doubling,  // log2(P) steps of N bytes.
    recursive_halving,   // log2(P) steps, under N bytes in all. Each seat is left with its segment.
    rabenseifner,        // Twice that, after which all have everything.
  };

  // Wire elements, which are read from the pieces' inputs and reduced in their outputs. If the
  // reducer keeps the elements' width, the result has been through Reducer::store.
  struct Chunk {
    SgList data;
    std::vector<size_t> cuts;  // Where each seat's segment begins, and the last one ends.
  };

  explicit Channel(Peers& peers) : peers_(peers) {}

  // How many beats after it was started a parcel is complete. The same on all nodes.
  static size_t pipeline_depth(const NodeTree& tree, Pattern pattern);

  void open(const Reducer& reducer, Pattern pattern, size_t chunks);
  // Call for each beat in turn, until the last parcel is complete.
  void begin_step(size_t step);
  // Then, while there are any, fill and start the parcel that has the beat's number.
  Chunk& chunk(size_t index) { return chunks_[index % chunks_.size()]; }
  void start(size_t index) { post(0, index); }

 private:
  struct Exchange {
    int peer = -1;        // None if this node sits the step out.
    Range send, receive;  // In segments.
    bool merges = false;
    bool mine_first = false;
    bool is_first = false;  // It reads the inputs.
    bool completes = false;
    int level = -1;  // In the tree of seats.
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
