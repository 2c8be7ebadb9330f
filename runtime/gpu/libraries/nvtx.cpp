#include "runtime/gpu/libraries/nvtx.h"

#include "common/error.h"
#include "runtime/base/log.h"
#include "runtime/base/settings.h"
#include "runtime/gpu/libraries/library.h"

namespace hvd::gpu {
namespace {

struct Nvtx {
  uint64_t (*start)(const char*) = nullptr;
  void (*end)(uint64_t) = nullptr;
};

// NVTX 3 is all headers, which a build without the toolkit lacks. These libraries export it: the
// first up to CUDA 12, the second from then on.
Nvtx load() {
  if (environment_flag("HOROVOD_DISABLE_NVTX_RANGES")) return {};
  for (const char* soname : {"libnvToolsExt.so.1", "libnvtx3interop.so.1"}) {
    try {
      const Library library = Library::find(soname, {"nvidia/nvtx/lib", "nvidia/cu13/lib"});
      Nvtx api;
      library.require_symbol(api.start, "nvtxRangeStartA");
      library.require_symbol(api.end, "nvtxRangeEnd");
      log(LogLevel::debug, cat("NVTX ranges go to ", library.path()));
      return api;
    } catch (const Error& error) {
      log(LogLevel::debug, error.what());
    }
  }
  return {};
}

const Nvtx& nvtx() {
  static const Nvtx* const api = new Nvtx(load());
  return *api;
}

}  // namespace

NvtxRange::NvtxRange(const std::string& name) {
  if (nvtx().start != nullptr) id_ = nvtx().start(name.c_str());
}

NvtxRange::~NvtxRange() {
  if (nvtx().end != nullptr) nvtx().end(id_);
}

}  // namespace hvd::gpu
