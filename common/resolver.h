#pragma once

#include <string>
#include <vector>

#include "common/address.h"

namespace hvd {

// Returns no address if the name does not resolve. The call may block for a long time.
std::vector<IpAddress> resolve_host(const std::string& name);

}  // namespace hvd
