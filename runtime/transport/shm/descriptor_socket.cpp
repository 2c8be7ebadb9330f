#include "runtime/transport/shm/descriptor_socket.h"

#include <sys/socket.h>

#include "runtime/base/socket.h"

namespace hvd {

DescriptorSocket DescriptorSocket::create() {
  int ends[2] = {-1, -1};
  ::socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends);
  return {{ends[0], "create a socket pair"}, {ends[1], "create a socket pair"}};
}

bool DescriptorSocket::show(int descriptor) const {
  return send_descriptors(entrance, {&descriptor, 1});
}

Descriptor DescriptorSocket::copy() const {
  auto shown = receive_descriptors(exit, 1, MSG_PEEK);
  return shown && !shown->empty() ? std::move(shown->front()) : Descriptor();
}

void DescriptorSocket::clear() const {
  receive_descriptors(exit, 1);
}

}  // namespace hvd
