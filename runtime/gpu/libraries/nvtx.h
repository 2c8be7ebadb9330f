#pragma once

#include <cstdint>
#include <string>

namespace hvd::gpu {

// A named span in a profiler such as Nsight Systems. It may end on another thread. It does nothing
// without an NVTX library, or with HOROVOD_DISABLE_NVTX_RANGES.
class NvtxRange {
 public:
  explicit NvtxRange(const std::string& name);
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange();

 private:
  uint64_t id_ = 0;
};

}  // namespace hvd::gpu
