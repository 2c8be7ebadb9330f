// The inside of the stand-in for libcuda.so.1, and the part of it that the stand-in NCCL uses.
//
// It is as awkward as a driver may legally be. Streams run late, each on a thread of its own.
// Device addresses fault on the host. New memory holds garbage. Freeing memory waits for the whole
// device. Touching memory that is not there breaks the context for good.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>

#define STANDIN_EXPORT __attribute__((visibility("default")))

namespace standin {

// CUresult
enum Result : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kInvalidPtx = 218,
  kJitCompilerNotFound = 221,
  kInvalidHandle = 400,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kMisalignedAddress = 716,
  kNotSupported = 801,
};

// Thrown inside the stand-in; an entry point returns the code, and a stream makes it sticky.
struct STANDIN_EXPORT Failure : std::exception {
  explicit Failure(Result result) : code(result) {}
  Result code;
};

struct Stream;

struct Context {
  int gpu = 0;  // Its index in the machine, whatever CUDA_VISIBLE_DEVICES says.
  int ordinal = 0;
  std::atomic<Result> broken{kSuccess};
  std::shared_ptr<Stream> default_stream;
};

struct Stream {
  Context* context = nullptr;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> tasks;  // The front one stays while it runs.
  uint64_t queued = 0;
  uint64_t finished = 0;
  bool destroyed = false;
  bool capturing = false;
};

// The calling thread's context. Throws if it has none, or a broken one.
STANDIN_EXPORT Context& current_context();
// Null is the current context's default stream. Throws for a handle that is not live.
STANDIN_EXPORT std::shared_ptr<Stream> find_stream(void* handle);
STANDIN_EXPORT void enqueue(Stream& stream, std::function<void()> task);
// Waits for all that is queued on the context's streams now.
STANDIN_EXPORT void synchronize(const Context& context);

// A stretch of device memory and where its bytes really are.
struct Extent {
  uint64_t address = 0;
  size_t size = 0;
  char* bytes = nullptr;
};

// The allocation of `context` that holds all these bytes. Throws kIllegalAddress if there is none.
STANDIN_EXPORT Extent find_extent(const Context& context, uint64_t address, size_t size);

inline char* resolve(const Context& context, const void* address, size_t size) {
  const auto number = reinterpret_cast<uint64_t>(address);
  const Extent extent = find_extent(context, number, size);
  return extent.bytes + (number - extent.address);
}

// Whether STANDIN_FAULTS, a list separated by commas, or standin_set_faults names `fault`.
STANDIN_EXPORT bool has_fault(const std::string& fault);

void require_initialized();
std::shared_ptr<Stream> make_stream(Context& context);

// Runs the body of an entry point.
template <typename Body>
int entry(Body&& body) {
  try {
    require_initialized();
    body();
    return kSuccess;
  } catch (const Failure& failure) {
    return failure.code;
  }
}

inline void require(bool condition, Result otherwise) {
  if (!condition) throw Failure{otherwise};
}

// State that threads may still use while the process exits.
template <typename T>
T& immortal() {
  static T* const value = new T;
  return *value;
}

}  // namespace standin
