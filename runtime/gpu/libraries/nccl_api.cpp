#include "runtime/gpu/libraries/nccl_api.h"

#include "runtime/base/settings.h"

namespace hvd::gpu {
namespace {

Nccl load() {
  const std::string chosen = environment_text("HVDRUN_NCCL_LIBRARY");
  const Library library =
      chosen.empty() ? Library::find("libnccl.so.2", {"nvidia/nccl/lib"}) : Library::open(chosen);
  Nccl api;
#define HVD_REQUIRE(name, ...) library.require_symbol(api.name, #name);
#define HVD_FIND(name, ...) library.find_symbol(api.name, #name);
  HVD_NCCL_FUNCTIONS(HVD_REQUIRE)
  HVD_NCCL_OPTIONAL_FUNCTIONS(HVD_FIND)
#undef HVD_REQUIRE
#undef HVD_FIND
  api.path = library.path();
  api.check(api.ncclGetVersion(&api.version));
  return api;
}

}  // namespace

const Nccl& nccl() {
  // The table is never destroyed, because threads may still use it while the process exits.
  static const Nccl* const api = new Nccl(load());
  return *api;
}

void Nccl::check(int result) const {
  if (result == kNcclSuccess || result == kNcclInProgress) return;
  const char* detail = ncclGetLastError != nullptr ? ncclGetLastError(nullptr) : nullptr;
  if (detail == nullptr || *detail == '\0') detail = "NCCL_DEBUG=WARN shows more";
  const std::string message = cat("NCCL ", nccl_version_text(version), " reports ",
                                  ncclGetErrorString(result), ": ", detail);
  if (result == kNcclSystemError || result == kNcclRemoteError) throw NcclNetworkError(message);
  fail(ErrorKind::system, message);
}

std::string nccl_version_text(int version) {
  const int major_unit = version < 10000 ? 1000 : 10000;
  return cat(version / major_unit, '.', version % major_unit / 100, '.', version % 100);
}

LibraryInfo find_nccl() try {
  const Nccl& api = nccl();
  return {api.version, cat(nccl_version_text(api.version), " (", api.path, ')')};
} catch (const Error& error) {
  return {0, error.what()};
}

}  // namespace hvd::gpu
