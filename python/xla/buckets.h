// The buckets of allreduces that one call of the handler has started and a later one finishes.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "runtime/include/hvd.h"

namespace hvd::xla {

using Operation = std::shared_ptr<hvd_op>;

class StartedBuckets {
 public:
  // The process set and name of the allreduce.
  using Key = std::pair<int32_t, std::string>;

  static StartedBuckets& instance();

  void add(const Key& key, int32_t bucket, Operation op);
  // Throws Failure unless that bucket has been added.
  Operation take(const Key& key, int32_t bucket);
  // Makes `stream` wait for the allreduce's remaining buckets, whatever their outcome, and forgets
  // them. XLA frees the buffers of a program that fails, so the runtime must be done with them.
  void abandon(const Key& key, void* stream);
  // Blocks until no started bucket uses its memory. This is for a program that is about to fail
  // outside the handler, which then gets no chance to abandon its buckets.
  void wait_for_all();

 private:
  std::mutex mutex_;
  std::map<Key, std::map<int32_t, Operation>> started_;
};

}  // namespace hvd::xla
