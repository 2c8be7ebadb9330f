#pragma once

#include <chrono>
#include <functional>

namespace hvd {

// Called every kCancelCheckInterval by a slow, blocking step. It throws to abandon the step.
using CancelCheck = std::function<void()>;

inline constexpr std::chrono::milliseconds kCancelCheckInterval{50};

}  // namespace hvd
