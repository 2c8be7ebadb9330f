#pragma once

#include <string>
#include <vector>

namespace hvd::gpu {

// What --check-build shows of a library: its version, or 0, and what was found or why nothing was.
struct LibraryInfo {
  int version = 0;
  std::string text;
};

// A shared library that is opened when first needed and never closed.
class Library {
 public:
  // Takes the first of: the copy that the process has loaded, the copy in one of NVIDIA's wheels
  // (`wheel_folders` are relative to site-packages), the one on the system's search path. Throws if
  // there is none.
  static Library find(const std::string& soname, const std::vector<std::string>& wheel_folders);
  static Library open(const std::string& path);

  [[nodiscard]] std::string path() const;

  // Returns null if the library lacks it.
  template <typename Function>
  void find_symbol(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(symbol(name, false));
  }
  template <typename Function>
  void require_symbol(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(symbol(name, true));
  }

 private:
  explicit Library(void* handle) : handle_(handle) {}
  [[nodiscard]] void* symbol(const char* name, bool required) const;

  void* handle_;
};

}  // namespace hvd::gpu
