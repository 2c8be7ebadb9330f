#pragma once

#include <string_view>

namespace hvd {

// Returns python/startup/ as a ZIP archive. The build makes it, in cmake/EmbedArchive.cmake.
std::string_view startup_archive();

}  // namespace hvd
