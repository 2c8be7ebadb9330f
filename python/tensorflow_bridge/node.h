// What is fixed about one of our nodes in a graph.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "python/submit.h"
#include "runtime/include/hvd.h"

namespace hvd::tf {

enum class Kind {
  // Collectives.
  allreduce = kAllreduce,
  broadcast = kBroadcast,
  allgather = kAllgather,
  reducescatter = kReducescatter,
  alltoall = kAlltoall,
  join = kJoin,
  // Queries.
  size,
  local_size,
  rank,
  local_rank,
  included,
  count_step,
};

struct OpType {
  const char* name;
  Kind kind;
  bool grouped = false;

  [[nodiscard]] constexpr bool is_query() const { return kind > Kind::join; }
  [[nodiscard]] constexpr bool has_tensors() const { return kind < Kind::join; }
};

struct ProcessSet {
  int32_t id = 0;
  int32_t size = 1;
  int32_t group_rank = 0;  // -1 outside the set.
};

// A collective's inputs are its tensors, then its splits if any, then its key if any.
struct Node {
  OpType type;
  bool on_gpu = false;
  bool has_splits = false;
  // An eager op has no name of its own. Were its key an attribute, TensorFlow would build and
  // keep a kernel for each.
  bool has_key = false;
  std::string name;
  // A graph outlives the ids, which an elastic reset gives anew. So the ranks, if any, come first.
  std::vector<int32_t> set_ranks;
  int32_t set_id = 0;
  int32_t reduce_op = 0;
  int32_t root_rank = 0;
  int32_t counter = 0;
  float prescale = 1;
  float postscale = 1;

  hvd_status find_set(ProcessSet& set) const {
    set.id = set_id;
    const hvd_status status =
        set_ranks.empty() ? HVD_OK
                          : hvd_find_process_set(set_ranks.data(), set_ranks.size(), &set.id);
    return status == HVD_OK ? hvd_get_process_set(set.id, &set.size, &set.group_rank) : status;
  }
};

}  // namespace hvd::tf
