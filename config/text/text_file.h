// The one place that reads users' text files.
#pragma once

#include <cstddef>
#include <string>

namespace hvd {

inline constexpr size_t kMaxFileBytes = size_t{8} << 20;

// The text as UTF-8 with "\n" line ends, however an editor saved it.
std::string normalise_text(std::string bytes);
std::string read_text_file(const std::string& path);

}  // namespace hvd
