// Hands samples of a compiled program's parameters to Python, which compares them between ranks.
//
// A callback of JAX's own would run in every step, and keep the program out of JAX's disk cache.
#pragma once

#include <cstdint>
#include <span>

namespace hvd::xla {

// Collective. Throws Failure if the replicas differ.
void check_replicas(int32_t counter, std::span<const float> samples, bool on_gpu, void* stream);

}  // namespace hvd::xla
