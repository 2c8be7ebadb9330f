#include "runtime/gpu/libraries/library.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include "common/error.h"

namespace hvd::gpu {
namespace {

constexpr int kMode = RTLD_NOW | RTLD_LOCAL;

// In a wheel this code is in site-packages/horovod/lib.
std::string site_packages() {
  Dl_info self{};
  if (::dladdr(&kMode, &self) == 0 || self.dli_fname == nullptr) return "";
  const std::string path = self.dli_fname;
  return path.substr(0, path.rfind('/') + 1) + "../../";
}

}  // namespace

Library Library::find(const std::string& soname, const std::vector<std::string>& wheel_folders) {
  if (void* loaded = ::dlopen(soname.c_str(), kMode | RTLD_NOLOAD)) return Library(loaded);
  for (const std::string& folder : wheel_folders) {
    const std::string path = cat(site_packages(), folder, "/", soname);
    if (::access(path.c_str(), R_OK) == 0) return open(path);
  }
  return open(soname);
}

Library Library::open(const std::string& path) {
  void* handle = ::dlopen(path.c_str(), kMode);
  if (handle == nullptr) fail(ErrorKind::system, ::dlerror());
  return Library(handle);
}

std::string Library::path() const {
  link_map* map = nullptr;
  return ::dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "";
}

void* Library::symbol(const char* name, bool required) const {
  void* address = ::dlsym(handle_, name);
  if (address == nullptr && required) {
    fail(ErrorKind::system, path(), " has no ", name,
         ", so it is too old or not the right library");
  }
  return address;
}

}  // namespace hvd::gpu
