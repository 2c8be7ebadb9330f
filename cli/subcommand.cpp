#include "cli/subcommand.h"

#include "cli/argument_parser.h"
#include "common/strings.h"

namespace hvd {

std::string Subcommand::usage() const {
  return cat(name, " [OPTIONS]", operand.empty() ? "" : " ", operand);
}

Options Subcommand::options_with_help() const {
  Options all = options;
  all.push_back({{"-h", "--help"}, "", {}, "Print this help"});
  return all;
}

std::optional<SubcommandArguments> Subcommand::parse(const std::vector<std::string>& words) const {
  const Options known = options_with_help();
  auto [arguments, rest] =
      parse_arguments(known, words, "hvdrun " + name, [](const std::string&) { return true; });
  for (const std::string& word : rest) arguments.push_back({.value = word});
  SubcommandArguments result;
  for (const auto& [option, flag, value] : arguments) {
    if (option == &known.back()) return std::nullopt;
    if (option != nullptr) {
      if (!result.values.emplace(option->flags.back(), value).second)
        reject(flag, " is given twice");
    } else if (operand.empty() || !result.operand.empty()) {
      reject("unexpected ", in_quotes(value), "; the usage is hvdrun ", usage(), ", and hvdrun -- ",
             name, " runs a program of that name");
    } else {
      result.operand = value;
    }
  }
  if (!operand.empty() && operand[0] != '[' && result.operand.empty()) {
    reject(operand, " is missing; the usage is hvdrun ", usage());
  }
  return result;
}

}  // namespace hvd
