#pragma once

#include <array>
#include <vector>

#include "runtime/collectives/node_tree.h"
#include "runtime/collectives/scatter_gather_list.h"
#include "runtime/transport/remote_peers.h"

namespace hvd {

// One rank's part in reducing a stream of parcels with the ranks that have its place on the other
// nodes, along the node tree.
//
// A parcel goes through a fixed list of steps, each an exchange with one peer, and takes two beats
// for each. So while one beat's data is being combined, the next beat's is on the wire.
class Lane {
 public:
  // With P seats, and N bytes. A node that stands in for a neighbour also sends it the result.
  enum class Route {
    exchange_all,  // log2(P) steps of N bytes.
    halve,         // log2(P) steps, under N bytes in all. Each seat is left with its segment.
    halve_double,  // Twice that, after which all have everything.
  };

  // Wire elements, which are read from the pieces' inputs and reduced in their outputs. If the
  // reducer keeps the elements' width, the result has been through Reducer::store.
  struct Parcel {
    Pieces data;
    std::vector<size_t> cuts;  // Where each seat's segment begins, and the last one ends.
  };

  explicit Lane(Team& team) : team_(team), conveyor_(team) {}

  // How many beats after it was started a parcel is complete. The same on all nodes.
  static size_t beats_under_way(const NodeTree& tree, Route route);

  void open(const Reducer& reducer, Route route, size_t parcels);
  // Call for each beat in turn, until the last parcel is complete.
  void begin_beat(size_t beat);
  // Then, while there are any, fill and start the parcel that has the beat's number.
  Parcel& parcel(size_t index) { return parcels_[index % parcels_.size()]; }
  void start(size_t index);

 private:
  struct Step {
    int peer = -1;     // None if this node sits the step out.
    Share give, take;  // In segments.
    bool merges = false;
    bool mine_first = false;
    bool is_first = false;  // It reads the inputs.
    bool completes = false;
    int level = -1;  // In the tree of seats.
  };

  void plan(Route route);
  void post(size_t step, size_t index);
  void merge(size_t step, size_t index);
  std::vector<std::byte>& scratch(size_t step, size_t index) {
    return scratch_[2 * step + index % 2];
  }

  Team& team_;
  Conveyor conveyor_;
  const Reducer* reducer_ = nullptr;
  size_t parcel_count_ = 0;
  std::vector<Step> steps_;
  std::vector<Parcel> parcels_;
  std::vector<std::vector<std::byte>> scratch_;
};

}  // namespace hvd
