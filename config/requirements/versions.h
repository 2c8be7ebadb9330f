// Package versions, as pip and conda both order them.
#pragma once

#include <compare>
#include <string>

namespace hvd {

// A local part, such as "+cu121", does not count.
std::strong_ordering compare_versions(const std::string& a, const std::string& b);

// Whether `version` meets a specifier such as ">=1.2,<2", "~=1.4", "1.2.*", "=1.2" or "1.0|1.2".
// Every version meets an empty specifier. An invalid specifier throws.
bool satisfies(const std::string& version, const std::string& specifier);

}  // namespace hvd
