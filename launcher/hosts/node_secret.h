// The secret that the nodes of a job prove to each other. See docs/guides/torchrun.md.
#pragma once

#include <string>

#include "rpc/tls.h"

namespace hvd {

struct NodeSecret {
  std::string path;  // Empty if there is none. TLS then runs under a key that everyone knows.
  TlsContext context;
};

// Reads `file`, unless that is empty. Otherwise it looks for a mounted secret, and then for one in
// the home directory, which it makes if that is on a network file system. This may block.
NodeSecret find_node_secret(const std::string& file);

}  // namespace hvd
