// Device memory, pinned host memory and copies. A device address is a mapping that nobody may
// touch; its bytes are in a second mapping.
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

#include "tests/gpu/standins/driver.h"

namespace standin {
namespace {

constexpr int kGarbage = 0xcd;
constexpr size_t kGarbageBytes = size_t{4} << 20;  // Beyond this, pages stay untouched.

struct Allocation {
  Extent extent;
  const Context* context = nullptr;  // Null for pinned host memory.
};

struct Memory {
  std::mutex mutex;
  std::map<uint64_t, Allocation> by_address;
};

char* map_pages(size_t size, int protection) {
  void* pages = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(pages != MAP_FAILED, kOutOfMemory);
  return static_cast<char*>(pages);
}

uint64_t allocate(size_t size, bool on_device) {
  const Context& context = current_context();
  require(size > 0, kInvalidValue);
  require(!on_device || !has_fault("out_of_memory"), kOutOfMemory);
  char* bytes = map_pages(size, PROT_READ | PROT_WRITE);
  std::memset(bytes, kGarbage, std::min(size, kGarbageBytes));
  const auto address = reinterpret_cast<uint64_t>(on_device ? map_pages(size, PROT_NONE) : bytes);
  auto& memory = immortal<Memory>();
  const std::lock_guard lock(memory.mutex);
  memory.by_address[address] = {{address, size, bytes}, on_device ? &context : nullptr};
  return address;
}

void release(uint64_t address, bool on_device) {
  synchronize(current_context());
  auto& memory = immortal<Memory>();
  const std::lock_guard lock(memory.mutex);
  const auto found = memory.by_address.find(address);
  require(found != memory.by_address.end(), kInvalidValue);
  require((found->second.context != nullptr) == on_device, kInvalidValue);
  // A device address stays reserved, so that it is never valid again.
  munmap(found->second.extent.bytes, found->second.extent.size);
  memory.by_address.erase(found);
}

// Has no extent if the driver does not know the address.
Allocation look_up(uint64_t address) {
  auto& memory = immortal<Memory>();
  const std::lock_guard lock(memory.mutex);
  auto found = memory.by_address.upper_bound(address);
  if (found == memory.by_address.begin()) return {};
  const Allocation& allocation = (--found)->second;
  return address - allocation.extent.address < allocation.extent.size ? allocation : Allocation{};
}

// With this variable, ordinary memory passes for device memory, so that a framework's CPU tensors
// can play its GPU tensors. STANDIN_HOST_ORDINAL says whose, if the driver is asked.
bool host_is_device() {
  static const bool on = std::getenv("STANDIN_HOST_IS_DEVICE") != nullptr;
  return on;
}

bool is_pageable(uint64_t address) {
  return look_up(address).extent.bytes == nullptr && !host_is_device();
}

// One end of a copy, on a device or on the host.
char* copy_end(uint64_t address, size_t size) {
  const Extent extent = look_up(address).extent;
  if (extent.bytes == nullptr) return reinterpret_cast<char*>(address);
  require(address + size <= extent.address + extent.size, kInvalidValue);
  return extent.bytes + (address - extent.address);
}

}  // namespace

Extent find_extent(const Context& context, uint64_t address, size_t size) {
  const auto [extent, owner] = look_up(address);
  if (extent.bytes == nullptr && host_is_device()) {
    const uint64_t page = address / 4096 * 4096;
    return {page, std::max<size_t>(4096, address + size - page), reinterpret_cast<char*>(page)};
  }
  require(owner == &context && address + size <= extent.address + extent.size, kIllegalAddress);
  return extent;
}

extern "C" {

// The bytes of device and pinned memory that are allocated, for finding leaks.
STANDIN_EXPORT size_t standin_live_bytes() {
  auto& memory = immortal<Memory>();
  const std::lock_guard lock(memory.mutex);
  size_t total = 0;
  for (const auto& [address, allocation] : memory.by_address) total += allocation.extent.size;
  return total;
}

STANDIN_EXPORT int cuMemAlloc_v2(uint64_t* address, size_t size) {
  return entry([&] { *address = allocate(size, true); });
}

STANDIN_EXPORT int cuMemFree_v2(uint64_t address) {
  return entry([&] { release(address, true); });
}

STANDIN_EXPORT int cuMemHostAlloc(uint64_t* address, size_t size, unsigned /*flags*/) {
  return entry([&] { *address = allocate(size, false); });
}

STANDIN_EXPORT int cuMemFreeHost(uint64_t address) {
  return entry([&] { release(address, false); });
}

STANDIN_EXPORT int cuPointerGetAttribute(void* out, int attribute, uint64_t address) {
  return entry([&] {
    const Context* const owner = look_up(address).context;
    if (attribute == 9) {  // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
      require(address != 0 && !is_pageable(address), kInvalidValue);
      const char* const played = host_is_device() ? std::getenv("STANDIN_HOST_ORDINAL") : nullptr;
      *static_cast<int*>(out) = owner == nullptr && played != nullptr
                                    ? static_cast<int>(std::strtol(played, nullptr, 10))
                                    : (owner != nullptr ? *owner : current_context()).ordinal;
      return;
    }
    if (attribute == 8) {  // CU_POINTER_ATTRIBUTE_IS_MANAGED
      *static_cast<unsigned*>(out) = 0;
      return;
    }
    require(attribute == 2, kNotSupported);  // CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    require(!is_pageable(address), kInvalidValue);
    *static_cast<unsigned*>(out) = owner != nullptr ? 2 : 1;
  });
}

// With pageable host memory at either end the call waits, as the real one may.
STANDIN_EXPORT int cuMemcpyAsync(uint64_t to, uint64_t from, size_t size, void* handle) {
  return entry([&] {
    current_context();
    const auto stream = find_stream(handle);
    if (size == 0) return;
    require(to != 0 && from != 0 && (to + size <= from || from + size <= to), kInvalidValue);
    for (const uint64_t end : {to, from}) {
      copy_end(end, size);
      // Not every kind of memory can be reached from another device in this way.
      const Context* owner = look_up(end).context;
      require(owner == nullptr || owner == stream->context, kInvalidValue);
    }
    enqueue(*stream, [=] { std::memcpy(copy_end(to, size), copy_end(from, size), size); });
    if (is_pageable(to) || is_pageable(from)) {
      std::unique_lock lock(stream->mutex);
      stream->changed.wait(lock, [&, end = stream->queued] { return stream->finished >= end; });
    }
  });
}

STANDIN_EXPORT int cuMemcpyPeerAsync(void* to, const Context* target, const void* from,
                                     const Context* source, size_t size, void* handle) {
  return entry([&] {
    enqueue(*find_stream(handle),
            [=] { std::memcpy(resolve(*target, to, size), resolve(*source, from, size), size); });
  });
}

STANDIN_EXPORT int cuMemsetD32Async(uint64_t to, unsigned value, size_t count, void* handle) {
  return entry([&] {
    const auto stream = find_stream(handle);
    require(stream->context == &current_context(), kInvalidHandle);
    require(to % 4 == 0, kInvalidValue);
    enqueue(*stream, [=, context = stream->context] {
      char* bytes = resolve(*context, reinterpret_cast<void*>(to), count * 4);
      std::fill_n(reinterpret_cast<unsigned*>(bytes), count, value);
    });
  });
}

}  // extern "C"
}  // namespace standin
