// From the words of a command line to what they ask for.
#pragma once

#include <string>
#include <vector>

#include "cli/options.h"
#include "cli/subcommand.h"

namespace hvd {

// `words` leaves out the program's name. Reads the files that they name.
Invocation parse_command_line(std::vector<std::string> words);

std::string help_text(const std::string& program, const std::vector<Subcommand>& subcommands);

}  // namespace hvd
