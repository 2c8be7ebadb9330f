#include "runtime/gpu/backend.h"

namespace hvd {
namespace {

class NoGpu final : public DeviceBackend {
 public:
  void accept(Operation& op) override {
    fail(ErrorKind::invalid_argument, "'", op.request.name, "': GPU tensors are not supported");
  }
  bool run(SetInStep& /*set*/, std::vector<OperationPtr> /*operations*/) override {
    fail(ErrorKind::system, "GPU tensors are not supported");
  }
  void grant_turn(uint64_t /*serial*/) override {}
  void forget_set(uint64_t /*serial*/) override {}
  void peer_left(int /*rank*/, bool /*orderly*/, const Error& /*error*/) override {}
  void abort(const Error& /*error*/) override {}
};

}  // namespace

std::unique_ptr<DeviceBackend> make_gpu_backend(
    const Settings& /*settings*/, const std::function<void(const Error&)>& /*on_failure*/) {
  return std::make_unique<NoGpu>();
}

}  // namespace hvd
