#include "runtime/transport/shm/descriptor_socket.h"

#include <sys/socket.h>

#include "common/local_socket.h"

namespace hvd {

DescriptorSocket DescriptorSocket::create() {
  int ends[2] = {-1, -1};
  ::socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends);
  return {{ends[0], "create a socket pair"}, {ends[1], "create a socket pair"}};
}

bool DescriptorSocket::post(int descriptor) const {
  return send_descriptors(write_end.get(), {&descriptor, 1});
}

Descriptor DescriptorSocket::peek() const {
  std::vector<Fd> posted = receive_descriptors(read_end.get(), 1, 1, MSG_PEEK).descriptors;
  return posted.empty() ? Descriptor() : Descriptor(std::move(posted[0]), "receive a descriptor");
}

void DescriptorSocket::clear() const {
  receive_descriptors(read_end.get(), 1, 1);
}

}  // namespace hvd
