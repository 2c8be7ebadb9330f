#pragma once

#include <string>
#include <string_view>

namespace hvd {

// SipHash-2-4 with a 16-byte key and a 16-byte result: a message authentication code small enough
// to spare the runtime a cryptography library, which would clash with the frameworks' own.
std::string siphash128(std::string_view key, std::string_view message);

}  // namespace hvd
