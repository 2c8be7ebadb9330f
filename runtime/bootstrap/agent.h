#pragma once

#include "runtime/bootstrap/bootstrap.h"

namespace hvd {

// Rendezvous through hvdrun's agent on this host, by the protocol of proto/frames.h.
std::unique_ptr<Rendezvous> agent_rendezvous(const std::string& socket_name, frames::Join request);

}  // namespace hvd
