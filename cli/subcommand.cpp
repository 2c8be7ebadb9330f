#include "cli/subcommand.h"

#include <algorithm>
#include <utility>

#include "common/strings.h"

namespace hvd {
namespace {

const Subcommand::Flag& find_flag(const Subcommand& subcommand, const std::string& name) {
  std::vector<std::string> known;
  for (const Subcommand::Flag& flag : subcommand.flags) {
    if (std::ranges::count(flag.names, name) > 0) return flag;
    known.push_back(flag.names.back());
  }
  reject("hvdrun ", subcommand.name, " has no option ", in_quotes(name), suggestion(name, known),
         subcommand.operand.empty() ? "" : " (put -- before a name that starts with a dash)");
}

}  // namespace

std::string Subcommand::usage() const {
  return cat(name, " [OPTIONS]", operand.empty() ? "" : " ", operand);
}

std::optional<Arguments> parse_arguments(const Subcommand& subcommand,
                                         const std::vector<std::string>& words) {
  Arguments arguments;
  bool options_ended = false;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (word == "--" && !std::exchange(options_ended, true)) continue;
    if (options_ended || !word.starts_with('-')) {
      if (subcommand.operand.empty() || !arguments.operand.empty()) {
        reject("unexpected ", in_quotes(word), "; the usage is hvdrun ", subcommand.usage(),
               ", and hvdrun -- ", subcommand.name, " runs a program of that name");
      }
      arguments.operand = word;
      continue;
    }
    if (word == "-h" || word == "--help") return std::nullopt;
    const size_t equals = word.find('=');
    const Subcommand::Flag& flag = find_flag(subcommand, word.substr(0, equals));
    const std::string& name = flag.names.back();
    if (arguments.has(name)) reject(name, " is given twice");
    std::string& value = arguments.given[name];
    if (equals != std::string::npos) {
      if (flag.value.empty()) reject(name, " takes no value");
      value = word.substr(equals + 1);
    } else if (!flag.value.empty()) {
      ++i;
      if (i == words.size() || words[i].starts_with("--")) reject(name, " needs ", flag.value);
      value = words[i];
    }
  }
  if (!subcommand.operand.empty() && subcommand.operand[0] != '[' && arguments.operand.empty()) {
    reject(subcommand.operand, " is missing; the usage is hvdrun ", subcommand.usage());
  }
  return arguments;
}

}  // namespace hvd
