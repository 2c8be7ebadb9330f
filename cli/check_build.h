// `hvdrun --check-build`, in the form that horovodrun prints it.
#pragma once

#include <string>

namespace hvd {

// hvdrun has the interface of this version of Horovod.
inline constexpr const char* kApiLevel = "0.28.1";

std::string check_build_text();

}  // namespace hvd
