#pragma once

#include <optional>
#include <string_view>

namespace hvd {

// Returns a file of ui/page/ or of the chart library, which are built into the executable.
std::optional<std::string_view> page_file(std::string_view name);

}  // namespace hvd
