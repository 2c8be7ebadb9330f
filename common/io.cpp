#include "common/io.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

#include "common/error.h"

namespace hvd {

std::pair<Fd, Fd> make_pipe() {
  int ends[2];
  if (::pipe2(ends, O_CLOEXEC) != 0) fail_errno("cannot make a pipe");
  return {Fd(ends[0]), Fd(ends[1])};
}

std::pair<Fd, Fd> make_socket_pair(int type) {
  int ends[2];
  if (::socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends) != 0) fail_errno("cannot make a socket");
  return {Fd(ends[0]), Fd(ends[1])};
}

Fd open_file(const std::string& path, int flags, int mode) {
  Fd file(::open(path.c_str(), flags | O_CLOEXEC, mode));
  if (!file) fail_errno("cannot open ", path);
  return file;
}

void set_non_blocking(int fd) {
  ::fcntl(fd, F_SETFL, ::fcntl(fd, F_GETFL) | O_NONBLOCK);
}

bool write_all(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(fd, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {
      pollfd writable{fd, POLLOUT, 0};
      ::poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

std::optional<std::string> read_some(int fd, size_t max_bytes) {
  char buffer[size_t{64} << 10];
  for (;;) {
    const ssize_t size = ::read(fd, buffer, std::min(max_bytes, sizeof buffer));
    if (size >= 0) return std::string(buffer, size);
    if (errno == EAGAIN) return std::nullopt;
    if (errno != EINTR) return "";
  }
}

std::string read_up_to(int fd, size_t max_bytes) {
  std::string bytes;
  while (bytes.size() < max_bytes) {
    const auto more = read_some(fd, max_bytes - bytes.size());
    if (!more || more->empty()) break;
    bytes += *more;
  }
  return bytes;
}

std::string text_if_readable(const std::string& path) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return file ? read_up_to(file.get(), size_t{16} << 20) : "";
}

Fd private_memory_file(const char* label) {
  Fd file(::memfd_create(label, MFD_CLOEXEC));
  if (!file || ::fchmod(file.get(), 0600) != 0) fail_errno("cannot make a file in memory");
  return file;
}

std::string path_for_others(int fd) {
  return cat("/proc/", ::getpid(), "/fd/", fd);
}

}  // namespace hvd
