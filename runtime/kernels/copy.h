#pragma once

#include <cstddef>

namespace hvd {

// memcpy for data on its way to or from another core, where the C library's string instructions are
// about a quarter slower than a loop that prefetches. `also`, unless null, gets a second copy.
void copy_bytes(std::byte* to, const std::byte* from, size_t bytes, std::byte* also = nullptr);

// Does the same for a source that this core will write to next. Its lines then change hands once.
void take_bytes(std::byte* to, const std::byte* from, size_t bytes);

// Empties `slot` into `to` and fills it from `from`. In one pass, the wait for another core's cache
// overlaps the wait for main memory.
void refill_bytes(std::byte* to, std::byte* slot, const std::byte* from, size_t bytes);

}  // namespace hvd
