#pragma once

#include <chrono>
#include <functional>

namespace hvd {

// A slow, blocking call runs this every kCancelCheckInterval. It throws to cancel the call.
using CancelCheck = std::function<void()>;

inline constexpr std::chrono::milliseconds kCancelCheckInterval{50};

}  // namespace hvd
