#include "common/random.h"

#include <sys/random.h>

#include "common/error.h"

namespace hvd {

std::string random_bytes(size_t count) {
  std::string bytes(count, '\0');
  for (size_t filled = 0; filled < count;) {
    const ssize_t got = ::getrandom(bytes.data() + filled, count - filled, 0);
    if (got < 0 && errno != EINTR) fail_errno("cannot read random bytes");
    if (got > 0) filled += static_cast<size_t>(got);
  }
  return bytes;
}

std::string random_hex(size_t count) {
  return to_hex(random_bytes(count));
}

}  // namespace hvd
