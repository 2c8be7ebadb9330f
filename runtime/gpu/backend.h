#pragma once

#include <functional>
#include <memory>

#include "runtime/base/settings.h"
#include "runtime/engine/device.h"

namespace hvd {

// Cheap: nothing is loaded and no thread starts before the first GPU operation. `on_failure` tells
// the rest of the runtime, and through it the other ranks, that the GPU path has failed for good.
std::unique_ptr<DeviceBackend> make_gpu_backend(
    const Settings& settings, const std::function<void(const Error&)>& on_failure);

}  // namespace hvd
