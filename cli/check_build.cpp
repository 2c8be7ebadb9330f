#include "cli/check_build.h"

#include <filesystem>

#include "agent/gpus.h"
#include "common/process.h"
#include "common/strings.h"
#include "common/text.h"

namespace hvd {
namespace {

constexpr const char* kWithoutPython = R"(

Available Frameworks:
    [ ] TensorFlow
    [ ] PyTorch
    [ ] MXNet
    [ ] JAX

Available Controllers:
    [ ] MPI
    [X] Gloo

Available Tensor Operations:
    [ ] NCCL
    [ ] DDL
    [ ] CCL
    [ ] MPI
    [X] Gloo

)";

}  // namespace

// Only Python can tell which frameworks import, and which NCCL they bring.
std::string check_build_text() {
  const Environment environment = current_environment();
  const std::string beside = std::filesystem::path(own_executable()).replace_filename("python3");
  std::string why = "there is no python3";
  for (const std::string& python : {beside, std::string("python3")}) {
    if (!find_program(python, environment)) continue;
    // It runs in "/", so that no folder called horovod here passes for the package.
    const Captured answer = run_captured({.arguments = {python, "-m", "horovod._check_build"},
                                          .environment = environment,
                                          .directory = "/"},
                                         std::chrono::seconds(600));
    if (answer.status.number() == 0) return answer.output;
    why = last_lines(answer.errors);
  }
  const Gpus gpus = find_gpus(environment);
  return cat("Horovod v", kApiLevel, ':', kWithoutPython, "CUDA driver: ", gpus.driver, " (",
             counted(gpus.count, "GPU"), ")\nFrameworks and NCCL were not checked: ", why, '\n');
}

}  // namespace hvd
