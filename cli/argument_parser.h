// The parser of hvdrun's and its subcommands' arguments. It follows Python's argparse, as
// horovodrun does: -np 4, -np=4, -Hh:2, and any unambiguous prefix. No C++ library does.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "config/options/option.h"

namespace hvd {

struct Argument {
  const Option* option;  // Null for an operand.
  std::string flag;      // The flag that was given, with an abbreviation spelled out.
  std::string value;     // A switch has "true", or "false" if the flag is a negation.
};

struct ParsedArguments {
  std::vector<Argument> arguments;
  std::vector<std::string> rest;  // The words that follow the last argument, or "--".
};

// Parsing stops at "--", or at a word that is no option and for which `is_operand` is false.
// `program` is what errors call the command.
ParsedArguments parse_arguments(const Options& options, const std::vector<std::string>& words,
                                const std::string& program,
                                const std::function<bool(const std::string&)>& is_operand);

}  // namespace hvd
