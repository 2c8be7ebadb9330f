#pragma once

#include <string>
#include <vector>

#include "common/address.h"

namespace hvd {

// The addresses of a name, or none. It may block for a long time.
std::vector<IpAddress> resolve_host(const std::string& name);

}  // namespace hvd
