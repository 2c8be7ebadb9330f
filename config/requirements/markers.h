// A pip requirement's environment marker, such as: python_version < "3.11" and os_name == "posix"
#pragma once

#include <map>
#include <string>

namespace hvd {

// Throws if the marker cannot be parsed.
bool marker_holds(const std::string& marker, const std::map<std::string, std::string>& values);

}  // namespace hvd
