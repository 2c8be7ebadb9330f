#pragma once

#include <cstddef>
#include <string>

namespace hvd {

// Returns bytes from the kernel's generator, which are fit for secrets.
std::string random_bytes(size_t count);

// Returns 2 * count hexadecimal digits.
std::string random_hex(size_t count);

}  // namespace hvd
