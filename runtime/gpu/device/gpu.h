#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/gpu/device/copy_kernel.h"
#include "runtime/gpu/device/cuda_event.h"
#include "runtime/gpu/device/memory_pool.h"
#include "runtime/gpu/libraries/cuda_api.h"

namespace hvd::gpu {

// One device, through its primary context, which is the one that frameworks use. It lasts as long
// as the process, so handles to operations stay valid after hvd_shutdown.
class Gpu {
 public:
  // Initialises the driver if need be. Throws if there is no such device.
  static Gpu& get(int ordinal);
  // Returns the devices that get() has been asked for.
  static std::vector<Gpu*> in_use();

  // Makes the device current on this thread, and restores what the caller had. It also lets the
  // thread use CUDA while another one captures a graph.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    int capture_mode_ = kCaptureModeRelaxed;
  };

  [[nodiscard]] int ordinal() const { return ordinal_; }
  [[nodiscard]] Context context() const { return context_; }
  // The UUID is the whole card's, also for a MIG slice: NCCL too refuses two slices of one card.
  [[nodiscard]] const Uuid& uuid() const { return uuid_; }

  // All of NCCL's work goes on this one stream, in the order of the grants.
  [[nodiscard]] Stream collective_stream() const { return collective_stream_; }
  // This stream is for work that waits for nothing, and so may be waited for.
  [[nodiscard]] Stream copy_stream() const { return copy_stream_; }

  // These need a Scope.
  std::unique_ptr<CudaEvent> record_event(Stream stream) {
    return std::make_unique<CudaEvent>(events_, stream);
  }
  MemoryPool& device_memory() { return device_memory_; }
  MemoryPool& pinned_memory() { return pinned_memory_; }
  const CopyKernel& copy_kernel();

  // Waits for everything on the device. Does not throw.
  void free_spare_memory();

 private:
  explicit Gpu(int ordinal);

  int ordinal_;
  Context context_ = nullptr;
  Uuid uuid_{};
  Stream collective_stream_ = nullptr;
  Stream copy_stream_ = nullptr;
  EventPool events_;
  MemoryPool device_memory_{MemoryPool::Kind::device};
  MemoryPool pinned_memory_{MemoryPool::Kind::pinned_host};
  std::mutex copy_kernel_mutex_;
  std::optional<CopyKernel> copy_kernel_;
};

}  // namespace hvd::gpu
