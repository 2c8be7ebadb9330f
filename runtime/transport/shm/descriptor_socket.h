#pragma once

#include <sys/socket.h>

#include "common/local_socket.h"
#include "runtime/base/descriptor.h"

namespace hvd {

// Lets any rank of a node give a descriptor to all the others without a connection to each. It is a
// socket pair of which they all hold both ends. One posts a descriptor, the others peek at it, and
// the first clears it. The callers keep those three apart. Nothing blocks.
struct DescriptorSocket {
  static DescriptorSocket create() {
    int ends[2] = {-1, -1};
    ::socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends);
    return {{ends[0], "create a socket pair"}, {ends[1], "create a socket pair"}};
  }

  [[nodiscard]] bool post(int descriptor) const {
    return send_descriptors(write_end.get(), {&descriptor, 1});
  }
  // Returns none if nothing is posted, or if this process has too many descriptors.
  [[nodiscard]] Descriptor peek() const {
    std::vector<Fd> posted = receive_descriptors(read_end.get(), 1, 1, MSG_PEEK).descriptors;
    return posted.empty() ? Descriptor() : Descriptor(std::move(posted[0]), "receive a descriptor");
  }
  void clear() const { receive_descriptors(read_end.get(), 1, 1); }

  Descriptor write_end, read_end;
};

}  // namespace hvd
