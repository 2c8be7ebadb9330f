// Compares our declarations with NVIDIA's headers, for those that the build has found. It holds no
// code, so the wheel is the same with or without them.
#include <cstddef>
#include <type_traits>

#include "runtime/gpu/libraries/nccl_api.h"

#ifdef HVD_CHECK_CUDA
#include <cuda.h>
#endif
#ifdef HVD_CHECK_NCCL
#include <nccl.h>
#endif

namespace hvd::gpu {

// A type as the calling convention sees it: enumerations are ints, and NVIDIA's structs are ours.
template <typename T>
struct Plain {
  using Type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <typename T>
  requires std::is_enum_v<T> && (sizeof(T) != sizeof(int))
struct Plain<T>;
template <typename T>
struct Plain<T*> {
  using Type = typename Plain<T>::Type*;
};
template <typename Result, typename... Parameters>
struct Plain<Result(Parameters...)> {
  using Type = typename Plain<Result>::Type(typename Plain<Parameters>::Type...);
};

template <typename Theirs, typename Ours>
struct Twin {
  static_assert(sizeof(Theirs) == sizeof(Ours) && alignof(Theirs) == alignof(Ours));
  using Type = Ours;
};

#define HVD_CHECK(name, Result, ...)                                                             \
  static_assert(std::is_same_v<Plain<decltype(::name)>::Type, Plain<Result(__VA_ARGS__)>::Type>, \
                #name " is declared differently");

// Older headers lack functions that we use.
#if defined(HVD_CHECK_CUDA) && CUDA_VERSION >= 10010
template <>
struct Plain<CUuuid> : Twin<CUuuid, Uuid> {};

#define HVD_CHECK_DRIVER(name, ...) HVD_CHECK(name, int, __VA_ARGS__)
HVD_CUDA_FUNCTIONS(HVD_CHECK_DRIVER)

static_assert(kCudaSuccess == CUDA_SUCCESS);
static_assert(kCudaInvalidValue == CUDA_ERROR_INVALID_VALUE);
static_assert(kCudaOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(kCudaNotReady == CUDA_ERROR_NOT_READY);
static_assert(kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(kEventDisableTiming == CU_EVENT_DISABLE_TIMING);
static_assert(kCaptureStatusNone == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kPointerMemoryType == CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
static_assert(kPointerIsManaged == CU_POINTER_ATTRIBUTE_IS_MANAGED);
static_assert(kPointerDeviceOrdinal == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
static_assert(kMemoryTypeDevice == CU_MEMORYTYPE_DEVICE);
#endif

#if defined(HVD_CHECK_NCCL) && NCCL_VERSION_CODE >= 2700
template <>
struct Plain<ncclUniqueId> : Twin<ncclUniqueId, UniqueId> {};

HVD_NCCL_FUNCTIONS(HVD_CHECK)

constexpr bool same(auto ours, auto theirs) {
  return static_cast<int>(ours) == static_cast<int>(theirs);
}

static_assert(same(kNcclSuccess, ncclSuccess) && same(kNcclSystemError, ncclSystemError));
static_assert(same(NcclType::int8, ncclInt8) && same(NcclType::uint8, ncclUint8));
static_assert(same(NcclType::int32, ncclInt32) && same(NcclType::uint32, ncclUint32));
static_assert(same(NcclType::int64, ncclInt64) && same(NcclType::uint64, ncclUint64));
static_assert(same(NcclType::float16, ncclFloat16) && same(NcclType::float32, ncclFloat32));
static_assert(same(NcclType::float64, ncclFloat64));
static_assert(same(NcclReduction::sum, ncclSum) && same(NcclReduction::product, ncclProd));
static_assert(same(NcclReduction::max, ncclMax) && same(NcclReduction::min, ncclMin));

#if NCCL_VERSION_CODE >= 21000 && defined(__CUDA_BF16_TYPES_EXIST__)
static_assert(same(NcclType::bfloat16, ncclBfloat16));
static_assert(kNcclWithBfloat16 == NCCL_VERSION(2, 10, 0));
#endif

#if NCCL_VERSION_CODE >= 21400
template <>
struct Plain<ncclConfig_t> {
  using Type = NcclConfig;
};

HVD_NCCL_OPTIONAL_FUNCTIONS(HVD_CHECK)

constexpr ncclConfig_t kDefaults = NCCL_CONFIG_INITIALIZER;
static_assert(same(kNcclInProgress, ncclInProgress) && same(kNcclRemoteError, ncclRemoteError));
static_assert(NcclConfig().magic == kDefaults.magic);
static_assert(NcclConfig().version == NCCL_VERSION(2, 14, 0));
static_assert(offsetof(NcclConfig, magic) == offsetof(ncclConfig_t, magic));
static_assert(offsetof(NcclConfig, version) == offsetof(ncclConfig_t, version));
static_assert(offsetof(NcclConfig, blocking) == offsetof(ncclConfig_t, blocking));
#endif

#if NCCL_VERSION_CODE >= 21700
static_assert(offsetof(NcclConfig, next_field) == offsetof(ncclConfig_t, cgaClusterSize));
static_assert(NcclConfig().next_field == kDefaults.cgaClusterSize);
#endif
#endif

}  // namespace hvd::gpu
