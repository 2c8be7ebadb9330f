#include "cli/argument_parser.h"

#include <algorithm>
#include <optional>

#include "common/strings.h"
#include "config/text/values.h"

namespace hvd {
namespace {

struct Match {
  const Option* option;
  std::string name;
  std::optional<std::string> value;
};

const Option* find_exact(const std::string& name) {
  for (const Option& option : all_options()) {
    if (std::ranges::count(option.names, name) > 0) return &option;
  }
  return nullptr;
}

std::vector<Match> find_inexact(const std::string& word, const Match& typed, bool from_horovod) {
  std::vector<Match> matches;
  for (const Option& option : all_options()) {
    if (option.from_horovod != from_horovod || (!from_horovod && option.group.empty())) continue;
    for (const std::string& name : option.names) {
      if (name.size() == 2 && !option.value.empty() && word.starts_with(name)) {
        matches.push_back({&option, name, word.substr(2)});
      } else if (name.starts_with(typed.name)) {
        matches.push_back({&option, name, typed.value});
      } else {
        continue;
      }
      break;
    }
  }
  return matches;
}

Match find_option(const std::string& word) {
  const size_t equals = word.find('=');
  Match typed{find_exact(word.substr(0, equals)), word.substr(0, equals)};
  if (equals != std::string::npos) typed.value = word.substr(equals + 1);
  if (typed.option != nullptr) return typed;
  std::vector<Match> matches = find_inexact(word, typed, true);
  if (matches.empty()) matches = find_inexact(word, typed, false);
  if (matches.size() == 1) return matches[0];
  std::vector<std::string> names;
  names.reserve(matches.size());
  for (const Match& match : matches) names.push_back(match.name);
  if (!names.empty()) reject(in_quotes(typed.name), " is ambiguous: it could be ", some_of(names));
  for (const Option& option : all_options()) {
    if (!option.group.empty()) names.insert(names.end(), option.names.begin(), option.names.end());
  }
  reject("unknown option ", in_quotes(typed.name), suggestion(typed.name, names),
         " (hvdrun --help lists the options)");
}

bool names_job_file(const std::string& word) {
  const std::string name = lower_case(word);
  return (name.ends_with(".yaml") || name.ends_with(".yml")) && !contains(name, "=");
}

}  // namespace

CommandLine spell_out(const std::vector<std::string>& words) {
  CommandLine line;
  auto next = words.begin();
  while (next != words.end() && *next != "--") {
    if (next->size() < 2 || !next->starts_with('-')) {
      if (!names_job_file(*next)) break;
      line.options.push_back({find_exact("--file"), "", *next++});
      continue;
    }
    const Match match = find_option(*next++);
    const size_t wanted = split_words(match.option->value).size();
    std::vector<std::string> values;
    if (match.value) values.push_back(*match.value);
    while (values.size() < wanted && next != words.end() && *next != "--" && !find_exact(*next)) {
      values.push_back(*next++);
    }
    if (values.size() > wanted) reject(match.name, " takes no value");
    if (values.size() < wanted) reject(match.name, " needs a value: ", match.option->value);
    line.options.push_back({match.option, match.name, join(values, " ")});
  }
  if (next != words.end() && *next == "--") ++next;
  line.command.assign(next, words.end());
  return line;
}

}  // namespace hvd
