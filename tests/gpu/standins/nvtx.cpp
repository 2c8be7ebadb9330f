// The stand-in for libnvToolsExt.so.1 prints the ranges that it is given.
#include <atomic>
#include <cinttypes>
#include <cstdio>

#include "tests/gpu/standins/driver.h"

extern "C" {

STANDIN_EXPORT uint64_t nvtxRangeStartA(const char* name) {
  static std::atomic<uint64_t> count{0};
  const uint64_t id = ++count;
  std::fprintf(stderr, "NVTX start %" PRIu64 " %s\n", id, name);
  return id;
}

STANDIN_EXPORT void nvtxRangeEnd(uint64_t id) {
  std::fprintf(stderr, "NVTX end %" PRIu64 "\n", id);
}
}
