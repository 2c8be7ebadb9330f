#include "python/step_counts.h"

#include <mutex>
#include <unordered_map>

#include "runtime/include/hvd.h"

namespace hvd {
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

}  // namespace hvd

extern "C" HVD_API int32_t hvd_step_count(int32_t counter) {
  const std::scoped_lock lock(hvd::counts().mutex);
  const auto found = hvd::counts().steps.find(counter);
  return found == hvd::counts().steps.end() ? 0 : found->second;
}

// A negative count removes the counter.
extern "C" HVD_API void hvd_set_step_count(int32_t counter, int32_t steps) {
  const std::scoped_lock lock(hvd::counts().mutex);
  if (steps < 0) {
    hvd::counts().steps.erase(counter);
  } else {
    hvd::counts().steps[counter] = steps;
  }
}
