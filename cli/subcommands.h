// The subcommands, as one table that running, --help and completion all read.
#pragma once

#include "cli/subcommand.h"

namespace hvd {

const std::vector<Subcommand>& all_subcommands();
// Null if that word is no subcommand.
const Subcommand* find_subcommand(const std::string& word);
// `words` are those after its name.
Outcome run_subcommand(const Subcommand& subcommand, const std::vector<std::string>& words);

}  // namespace hvd
