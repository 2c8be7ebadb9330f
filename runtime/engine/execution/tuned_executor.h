#pragma once

#include "runtime/engine/execution/autotuner.h"
#include "runtime/engine/execution/host_executor.h"

namespace hvd {

// Runs batches on a HostExecutor. While the global set is being autotuned it also times them, has
// the members agree on the times, and writes the log on the first.
class TunedExecutor {
 public:
  // Throws if the log cannot be opened.
  TunedExecutor(ProcessGroup& group, HostExecutor& executor);

  // This is collective. `bytes` is the batch's size as all members count it.
  void run(std::span<Operation* const> batch, size_t bytes);

 private:
  void write_log(std::string_view lines);

  ProcessGroup& group_;
  HostExecutor& executor_;
  Autotuner tuner_;
  Duration elapsed_{};
  Descriptor log_;
};

}  // namespace hvd
