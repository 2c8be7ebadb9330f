#include "python/tensorflow_bridge/step_counts.h"

#include <mutex>
#include <unordered_map>

#include "runtime/include/hvd.h"

namespace hvd::tf {
namespace {

struct Counts {
  std::mutex mutex;
  std::unordered_map<int32_t, int32_t> steps;
};

// It is never destroyed, since TensorFlow's threads may outlive static objects.
Counts& counts() {
  static auto* const instance = new Counts;
  return *instance;
}

}  // namespace

int32_t count_step(int32_t counter) {
  const std::scoped_lock lock(counts().mutex);
  const auto found = counts().steps.find(counter);
  return found == counts().steps.end() || found->second == INT32_MAX ? 0 : ++found->second;
}

}  // namespace hvd::tf

extern "C" HVD_API int32_t hvd_tensorflow_steps(int32_t counter) {
  const std::scoped_lock lock(hvd::tf::counts().mutex);
  const auto found = hvd::tf::counts().steps.find(counter);
  return found == hvd::tf::counts().steps.end() ? 0 : found->second;
}

// A negative count removes the counter.
extern "C" HVD_API void hvd_tensorflow_set_steps(int32_t counter, int32_t steps) {
  const std::scoped_lock lock(hvd::tf::counts().mutex);
  if (steps < 0) {
    hvd::tf::counts().steps.erase(counter);
  } else {
    hvd::tf::counts().steps[counter] = steps;
  }
}
