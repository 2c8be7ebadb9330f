#pragma once

#include <cstddef>
#include <string>

namespace hvd {

// Bytes from the kernel's generator, fit for secrets.
std::string random_bytes(size_t count);

// 2 * count hexadecimal digits.
std::string random_hex(size_t count);

}  // namespace hvd
