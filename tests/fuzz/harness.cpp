#include "tests/fuzz/harness.h"

#include <fcntl.h>

#include <atomic>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "common/io.h"
#include "common/random.h"

namespace hvd::fuzz {
namespace {

namespace fs = std::filesystem;

struct Scratch {
  Scratch() {
    fs::create_directory(path);
    fs::current_path(path);
    ::setenv("HOME", path.c_str(), 1);
  }
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path path = fs::canonical(fs::temp_directory_path()) / ("hvdrun-fuzz-" + random_hex(8));
};

const fs::path& scratch() {
  static const Scratch folder;
  return folder.path;
}

std::atomic<bool> confined = false;
std::string exception;

bool may_open(const char* path) {
  if (!confined || path == exception) return true;
  return (scratch() / path).lexically_normal().native().starts_with(scratch().native());
}

}  // namespace

std::string refusal_of(const std::string& input) {
  static const Forms all = forms();
  const size_t end = input.find('\n');
  const auto form = all.find(input.substr(0, end));
  if (end == std::string::npos || form == all.end()) return "its first line names no form";
  scratch();
  confined = true;
  std::string refusal;
  try {
    form->second(input.substr(end + 1));
  } catch (const Error& error) {
    refusal = error.what();
    require(!refusal.empty(), "an error has no message");
  }
  confined = false;
  return refusal;
}

void found(const std::string& what) {
  std::fprintf(stderr, "finding: %s\n", what.c_str());
  std::abort();
}

std::string scratch_file(const std::string& name, const std::string& bytes) {
  std::string path = scratch() / name;
  // Truncating a file to nothing makes ext4 write it to the disk when it is closed.
  const Fd file = surely(name, [&] { return open_file(path, O_WRONLY | O_CREAT); });
  require(write_all(file.get(), bytes) && ::ftruncate(file.get(), std::ssize(bytes)) == 0,
          "cannot write ", path);
  return path;
}

void let_open(const std::string& path) {
  exception = path;
}

}  // namespace hvd::fuzz

extern "C" {

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  hvd::fuzz::refusal_of({reinterpret_cast<const char*>(data), size});
  return 0;
}

// The linker sends our calls of open() here. Inputs name other files, and opening one such as
// /dev/stdin could block or have an effect.
// NOLINTBEGIN(bugprone-reserved-identifier)
int __real_open(const char* path, int flags, ...);
int __wrap_open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = (flags & O_CREAT) != 0 ? va_arg(rest, int) : 0;
  va_end(rest);
  if (hvd::fuzz::may_open(path)) return __real_open(path, flags, mode);
  errno = EACCES;
  return -1;
}
// NOLINTEND(bugprone-reserved-identifier)
}
