// `hvdrun --completion`.
#pragma once

#include <string>
#include <vector>

#include "cli/subcommand.h"

namespace hvd {

// `shell` is "bash" or "zsh".
std::string completion_script(const std::string& shell, const std::vector<Subcommand>& subcommands);

}  // namespace hvd
