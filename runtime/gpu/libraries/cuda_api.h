// The part of CUDA's driver API that we use. It is declared here so that building needs no toolkit;
// check_declarations.cpp compares it with cuda.h.
//
// Functions go by their exported names, whose meaning never changes, whereas each release of cuda.h
// maps the plain names to its newest variants. All of them exist from CUDA 10.1 on.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "runtime/gpu/libraries/library.h"

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;

namespace hvd::gpu {

using Context = CUctx_st*;
using EventHandle = CUevent_st*;
using Stream = CUstream_st*;
using DevicePointer = unsigned long long;
using Uuid = std::array<char, 16>;

inline constexpr int kCudaSuccess = 0;
inline constexpr int kCudaInvalidValue = 1;
inline constexpr int kCudaOutOfMemory = 2;
inline constexpr int kCudaNotReady = 600;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr int kCaptureStatusNone = 0;
inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr int kPointerMemoryType = 2;
inline constexpr int kPointerIsManaged = 8;
inline constexpr int kPointerDeviceOrdinal = 9;
inline constexpr int kMemoryTypeDevice = 2;

// X(name, parameters...). Each returns a CUresult.
#define HVD_CUDA_FUNCTIONS(X)                                                               \
  X(cuInit, unsigned)                                                                       \
  X(cuDriverGetVersion, int*)                                                               \
  X(cuGetErrorString, int, const char**)                                                    \
  X(cuDeviceGetCount, int*)                                                                 \
  X(cuDeviceGet, int*, int)                                                                 \
  X(cuDeviceGetUuid, Uuid*, int)                                                            \
  X(cuDevicePrimaryCtxRetain, Context*, int)                                                \
  X(cuCtxPushCurrent_v2, Context)                                                           \
  X(cuCtxPopCurrent_v2, Context*)                                                           \
  X(cuCtxGetStreamPriorityRange, int*, int*)                                                \
  X(cuStreamCreateWithPriority, Stream*, unsigned, int)                                     \
  X(cuStreamIsCapturing, Stream, int*)                                                      \
  X(cuStreamQuery, Stream)                                                                  \
  X(cuStreamSynchronize, Stream)                                                            \
  X(cuStreamWaitEvent, Stream, EventHandle, unsigned)                                       \
  X(cuThreadExchangeStreamCaptureMode, int*)                                                \
  X(cuEventCreate, EventHandle*, unsigned)                                                  \
  X(cuEventQuery, EventHandle)                                                              \
  X(cuEventRecord, EventHandle, Stream)                                                     \
  X(cuMemAlloc_v2, DevicePointer*, size_t)                                                  \
  X(cuMemFree_v2, DevicePointer)                                                            \
  X(cuMemHostAlloc, void**, size_t, unsigned)                                               \
  X(cuMemFreeHost, void*)                                                                   \
  X(cuPointerGetAttribute, void*, int, DevicePointer)                                       \
  X(cuMemcpyAsync, DevicePointer, DevicePointer, size_t, Stream)                            \
  X(cuMemcpyPeerAsync, DevicePointer, Context, DevicePointer, Context, size_t, Stream)      \
  X(cuMemsetD32Async, DevicePointer, unsigned, size_t, Stream)                              \
  X(cuModuleLoadData, CUmod_st**, const void*)                                              \
  X(cuModuleGetFunction, CUfunc_st**, CUmod_st*, const char*)                               \
  X(cuLaunchKernel, CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, Stream, void**, void**)

// Throws unless `result`, which `function` returned, is success.
void check_cuda(int result, const char* function);

// Calling the object throws on failure. `raw` returns the code instead.
template <typename... Parameters>
struct CudaFunction {
  const char* name;
  int (*raw)(Parameters...) = nullptr;

  void operator()(Parameters... arguments) const { check_cuda(raw(arguments...), name); }
};

struct Cuda {
#define HVD_DECLARE(name, ...) CudaFunction<__VA_ARGS__> name{#name};
  HVD_CUDA_FUNCTIONS(HVD_DECLARE)
#undef HVD_DECLARE
  std::string path;
};

// Opens libcuda.so.1, without initialising it. Throws if that fails, and tries again next time.
const Cuda& cuda();
// Initialises the driver, after which children that the process forks cannot use CUDA. A driver
// that sees no GPU counts as not found.
LibraryInfo find_driver();

inline DevicePointer device_pointer(const void* address) {
  return reinterpret_cast<DevicePointer>(address);
}

}  // namespace hvd::gpu
