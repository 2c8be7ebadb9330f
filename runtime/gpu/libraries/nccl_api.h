// The part of NCCL that we use. It is declared here so that building needs no toolkit;
// check_declarations.cpp compares it with nccl.h.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <type_traits>

#include "common/error.h"
#include "runtime/gpu/libraries/cuda_api.h"

struct ncclComm;

namespace hvd::gpu {

using UniqueId = std::array<char, 128>;

inline constexpr int kNcclSuccess = 0;
inline constexpr int kNcclSystemError = 2;
inline constexpr int kNcclRemoteError = 6;
inline constexpr int kNcclInProgress = 7;

// clang-format off
enum class NcclType : int {
  int8, uint8, int32, uint32, int64, uint64, float16, float32, float64, bfloat16,
};
// clang-format on
enum class NcclReduction : int { sum, product, max, min };

// Version codes. They have one more digit from 2.9 on, which keeps them in order.
inline constexpr int kNcclWithBfloat16 = 21000;
// From here on, a communicator that does not block starts a thread for every launch.
inline constexpr int kNcclDefersEveryLaunch = 22300;

// ncclConfig_t as 2.14 had it. Later releases read `size` bytes and use defaults for the rest.
struct NcclConfig {
  size_t size = sizeof(NcclConfig);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;
  // This is padding in 2.14, and from 2.17 on cgaClusterSize, which must say "not set".
  int next_field = -0x7fffffff - 1;
};

// X(name, result, parameters...)
#define HVD_NCCL_FUNCTIONS(X)                                                                     \
  X(ncclGetVersion, int, int*)                                                                    \
  X(ncclGetErrorString, const char*, int)                                                         \
  X(ncclGetUniqueId, int, UniqueId*)                                                              \
  X(ncclCommInitRank, int, ncclComm**, int, UniqueId, int)                                        \
  X(ncclCommGetAsyncError, int, ncclComm*, int*)                                                  \
  X(ncclCommCount, int, ncclComm*, int*)                                                          \
  X(ncclCommDestroy, int, ncclComm*)                                                              \
  X(ncclCommAbort, int, ncclComm*)                                                                \
  X(ncclGroupStart, int, void)                                                                    \
  X(ncclGroupEnd, int, void)                                                                      \
  X(ncclAllReduce, int, const void*, void*, size_t, NcclType, NcclReduction, ncclComm*, Stream)   \
  X(ncclReduce, int, const void*, void*, size_t, NcclType, NcclReduction, int, ncclComm*, Stream) \
  X(ncclReduceScatter, int, const void*, void*, size_t, NcclType, NcclReduction, ncclComm*,       \
    Stream)                                                                                       \
  X(ncclBroadcast, int, const void*, void*, size_t, NcclType, int, ncclComm*, Stream)             \
  X(ncclAllGather, int, const void*, void*, size_t, NcclType, ncclComm*, Stream)                  \
  X(ncclSend, int, const void*, size_t, NcclType, int, ncclComm*, Stream)                         \
  X(ncclRecv, int, void*, size_t, NcclType, int, ncclComm*, Stream)

// These are null in releases before 2.13 (the first) and 2.14 (the others).
#define HVD_NCCL_OPTIONAL_FUNCTIONS(X)                                        \
  X(ncclGetLastError, const char*, ncclComm*)                                 \
  X(ncclCommInitRankConfig, int, ncclComm**, int, UniqueId, int, NcclConfig*) \
  X(ncclCommFinalize, int, ncclComm*)

// A failure of the kind that NCCL also reports when a peer's process has died.
struct NcclNetworkError : Error {
  explicit NcclNetworkError(const std::string& message) : Error(ErrorKind::system, message) {}
};

struct Nccl {
#define HVD_DECLARE(name, Result, ...) std::add_pointer_t<Result(__VA_ARGS__)> name = nullptr;
  HVD_NCCL_FUNCTIONS(HVD_DECLARE)
  HVD_NCCL_OPTIONAL_FUNCTIONS(HVD_DECLARE)
#undef HVD_DECLARE
  int version = 0;
  std::string path;

  // Throws, with all that NCCL has to say, unless `result` is success or "in progress".
  void check(int result) const;
};

// Opens the library that HVDRUN_NCCL_LIBRARY names, or else libnccl.so.2, preferring the copy that
// a framework has loaded. Throws if that fails, and tries again next time.
const Nccl& nccl();
LibraryInfo find_nccl();

// Returns a text like "2.19.3".
std::string nccl_version_text(int version);

}  // namespace hvd::gpu
