#pragma once

#include "runtime/bootstrap/bootstrap.h"

namespace hvd {

// Bootstrap through hvdrun's agent on this host, by the protocol of proto/frames.h.
std::unique_ptr<Bootstrap> agent_bootstrap(const std::string& socket_name, frames::Join request);

}  // namespace hvd
