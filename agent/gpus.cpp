#include "agent/gpus.h"

#include <dlfcn.h>

#include "common/error.h"
#include "common/io.h"
#include "common/strings.h"

namespace hvd {
namespace {

std::vector<std::string> pci_addresses(void* driver, int count) {
  const auto get_device = reinterpret_cast<int (*)(int*, int)>(::dlsym(driver, "cuDeviceGet"));
  const auto get_address =
      reinterpret_cast<int (*)(char*, int, int)>(::dlsym(driver, "cuDeviceGetPCIBusId"));
  std::vector<std::string> addresses;
  if (get_device == nullptr || get_address == nullptr) return addresses;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int device = 0;
    char address[32] = {};
    if (get_device(&device, ordinal) != 0) break;
    if (get_address(address, sizeof address, device) != 0) break;
    addresses.emplace_back(address);
  }
  return addresses;
}

Gpus query_driver() {
  void* driver = ::dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) return {.driver = "not found"};
  const auto init = reinterpret_cast<int (*)(unsigned)>(::dlsym(driver, "cuInit"));
  const auto get_count = reinterpret_cast<int (*)(int*)>(::dlsym(driver, "cuDeviceGetCount"));
  const auto get_version = reinterpret_cast<int (*)(int*)>(::dlsym(driver, "cuDriverGetVersion"));
  int version = 0;
  if (init == nullptr || get_count == nullptr || get_version == nullptr ||
      get_version(&version) != 0) {
    return {.driver = "libcuda.so.1 gives no version", .driver_broken = true};
  }
  Gpus gpus{.driver = cat("CUDA ", version / 1000, '.', version % 1000 / 10)};
  constexpr int kNoDevice = 100;
  int error = init(0);
  if (error == 0) error = get_count(&gpus.count);
  gpus.driver_broken = error != 0 && error != kNoDevice;
  if (gpus.driver_broken) gpus.driver += cat(", failing with error ", error);
  gpus.pci_addresses = pci_addresses(driver, gpus.count);
  return gpus;
}

}  // namespace

Gpus find_gpus(const Environment& environment) {
  const Captured answer = run_captured({.arguments = {"hvdrun", kGpuArgument},
                                        .environment = environment,
                                        .program = "/proc/self/exe"},
                                       std::chrono::seconds(120));
  const auto lines = split(answer.output, '\n');
  if (answer.status.number() != 0 || lines.size() < 4 || !all_digits(lines[0])) {
    fail(ErrorKind::system, "the process that asks NVIDIA's driver for its GPUs ",
         answer.status.text());
  }
  return {.count = static_cast<int>(parse_integer(lines[0]).value_or(0)),
          .driver = lines[1],
          .driver_broken = lines[2] == "1",
          .pci_addresses = split_words(lines[3])};
}

int print_gpus() {
  const Gpus gpus = query_driver();
  const std::string answer = cat(gpus.count, '\n', gpus.driver, '\n', int{gpus.driver_broken}, '\n',
                                 join(gpus.pci_addresses, " "));
  return write_all(STDOUT_FILENO, answer) ? 0 : 1;
}

}  // namespace hvd
