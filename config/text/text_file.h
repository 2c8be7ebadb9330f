// The one place that reads users' text files.
#pragma once

#include <cstddef>
#include <string>

namespace hvd {

inline constexpr size_t kMaxFileBytes = size_t{8} << 20;

// Returns UTF-8 with "\n" line ends. The bytes are UTF-8, unless a byte-order mark says otherwise.
// Those that are invalid become U+FFFD, which does no harm in a comment.
std::string normalise_text(const std::string& bytes);
std::string read_text_file(const std::string& path);

}  // namespace hvd
