// horovodrun's users spell options by the rules of Python's argparse: -np 4, -np=4, -Hh:2, and any
// unambiguous prefix. CLI11 knows none of that, so this puts the words in one plain form for it.
#pragma once

#include <string>
#include <vector>

#include "cli/options.h"

namespace hvd {

struct Spelled {
  const Option* option;
  std::string typed;  // Its name as the user wrote it.
  std::string value;
};

struct CommandLine {
  std::vector<Spelled> options;
  std::vector<std::string> command;
};

// A word that names a YAML file, where the command would start, stands for --file.
CommandLine spell_out(const std::vector<std::string>& words);

}  // namespace hvd
