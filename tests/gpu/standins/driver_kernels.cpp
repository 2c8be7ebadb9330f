// Modules and launches. The fault "no_jit" refuses PTX, and "idle_kernels" launches nothing.
// ptx_interpreter.h has two more. STANDIN_PTX_FILE receives a copy of the module's text.
#include <cstdlib>
#include <fstream>

#include "tests/gpu/standins/driver.h"
#include "tests/gpu/standins/ptx_interpreter.h"

namespace standin {
namespace {

struct Function {
  const Context* context = nullptr;
  Kernel kernel;
};

using Module = std::map<std::string, Function>;

std::atomic<size_t> wide_accesses = 0;
std::atomic<size_t> narrow_accesses = 0;

}  // namespace

extern "C" {

STANDIN_EXPORT int cuModuleLoadData(Module** out, const char* text) {
  return entry([&] {
    require(!has_fault("no_jit"), kJitCompilerNotFound);
    if (const char* path = std::getenv("STANDIN_PTX_FILE")) std::ofstream(path) << text;
    auto module = std::make_unique<Module>();
    for (auto& [name, kernel] : parse_ptx(text)) {
      (*module)[name] = {&current_context(), std::move(kernel)};
    }
    *out = module.release();
  });
}

STANDIN_EXPORT int cuModuleGetFunction(const Function** out, const Module* module,
                                       const char* name) {
  return entry([&] {
    require(module->contains(name), kNotFound);
    *out = &module->at(name);
  });
}

STANDIN_EXPORT int cuLaunchKernel(const Function* function, unsigned grid_x, unsigned grid_y,
                                  unsigned grid_z, unsigned block_x, unsigned block_y,
                                  unsigned block_z, unsigned shared_bytes, void* handle,
                                  void** parameters, void** extra) {
  return entry([&] {
    const auto stream = find_stream(handle);
    require(function->context == &current_context(), kInvalidHandle);
    require(function->context == stream->context, kInvalidHandle);
    require(grid_x - 1 < INT32_MAX && grid_y - 1 < 65535 && block_x - 1 < 1024, kInvalidValue);
    require(grid_z == 1 && block_y == 1 && block_z == 1, kNotSupported);
    require(shared_bytes == 0 && extra == nullptr, kNotSupported);
    Launch launch{grid_x, grid_y, block_x};
    for (const Kernel::Parameter& parameter : function->kernel.parameters) {
      launch.parameters.append(static_cast<const char*>(*parameters++), parameter.size);
    }
    if (has_fault("idle_kernels")) return;
    enqueue(*stream, [=] {
      const Accesses accesses = run_kernel(*function->context, function->kernel, launch);
      wide_accesses += accesses.wide;
      narrow_accesses += accesses.narrow;
    });
  });
}

// The loads and stores of all kernels that have finished.
STANDIN_EXPORT size_t standin_wide_accesses() {
  return wide_accesses;
}

STANDIN_EXPORT size_t standin_narrow_accesses() {
  return narrow_accesses;
}

}  // extern "C"
}  // namespace standin
