#pragma once

#include <chrono>
#include <functional>

namespace hvd {

// Called every kCheckpointInterval by a slow, blocking step. It throws to abandon the step.
using Checkpoint = std::function<void()>;

inline constexpr std::chrono::milliseconds kCheckpointInterval{50};

}  // namespace hvd
