#include "cli/command_line.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <filesystem>
#include <set>

#include "cli/argument_parser.h"
#include "common/strings.h"
#include "config/job/job_options.h"

namespace hvd {
namespace {

bool names_job_file(const std::string& word) {
  const std::string name = lower_case(word);
  return (name.ends_with(".yaml") || name.ends_with(".yml")) && !contains(name, "=");
}

bool is_assignment(const std::string& word) {
  const std::string name = word.substr(0, word.find('='));
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !name.empty() && name.size() < word.size() && std::ranges::all_of(name, allowed);
}

// Leading NAME=value words set variables, as they do in a shell.
void take_assignments(JobSpec& spec) {
  const auto end = std::ranges::find_if_not(spec.command, is_assignment);
  for (auto word = spec.command.begin(); word != end; ++word) {
    spec.env[word->substr(0, word->find('='))] = word->substr(word->find('=') + 1);
  }
  spec.command.erase(spec.command.begin(), end);
}

void check_for_stray_host(const ParsedArguments& line) {
  if (line.arguments.empty() || line.rest.empty()) return;
  const Argument& last = line.arguments.back();
  const std::string& word = line.rest[0];
  const bool has_slots = contains(word, ":") && all_digits(word.substr(word.rfind(':') + 1));
  if (last.option->key != "hosts" || !has_slots) return;
  reject(in_quotes(word),
         " looks like a host, not a command; put a comma between hosts and no blank: ", last.flag,
         ' ', last.value, last.value.ends_with(',') ? "" : ",", word);
}

// Flags override files, and files override variables.
void set_options(const Options& options, std::vector<Argument> arguments) {
  for (const Option& option : options) {
    const std::string& variable = option.traits.variable;
    const char* text = variable.empty() ? nullptr : std::getenv(variable.c_str());
    if (text != nullptr) option.set(variable, text, Source::variable);
  }
  std::ranges::stable_sort(arguments, {},
                           [](const Argument& each) { return each.option->traits.priority; });
  std::set<const Option*> seen;
  for (const auto& [option, flag, value] : arguments) {
    option->set(flag, value, Source::flag, !seen.insert(option).second);
  }
}

bool take_word(std::vector<std::string>& words, const std::string& word) {
  if (words.empty() || words[0] != word) return false;
  words.erase(words.begin());
  return true;
}

// Keeps the job's hosts and environment, and replaces its command with the benchmark. That runs in
// the environment that the job activates, else in the one that hvdrun is installed in.
void make_benchmark(JobSpec& spec, const std::vector<std::string>& arguments) {
  const bool activates = !spec.software.conda.empty() || !spec.software.venv.empty();
  const std::string beside = std::filesystem::path(own_executable()).replace_filename("python3");
  const char* script = R"sh(exec "$(command -v "$0" || echo python3)" -m horovod._bench "$@")sh";
  spec.command = {"sh", "-c", script, activates ? "python3" : beside};
  spec.command.insert(spec.command.end(), arguments.begin(), arguments.end());
  spec.output.prefix = false;
  spec.restarts = 0;
}

}  // namespace

Invocation parse_command_line(std::vector<std::string> words) {
  Invocation invocation;
  const bool is_benchmark = take_word(words, "bench");
  if (!is_benchmark && take_word(words, "check")) invocation.action = Invocation::Action::check;
  const Options options = job_options(invocation);
  ParsedArguments line = parse_arguments(options, words, "hvdrun", names_job_file);
  const auto job_file = std::ranges::find(options, Option::Priority::job_file,
                                          [](const Option& each) { return each.traits.priority; });
  for (Argument& argument : line.arguments) {
    if (argument.option == nullptr) argument.option = &*job_file;
  }
  check_for_stray_host(line);
  set_options(options, line.arguments);
  for (const Argument& argument : line.arguments) {
    if (argument.option->group != kElasticGroup || invocation.spec.elastic.wanted()) continue;
    invocation.notices.push_back(argument.option->flags[0] +
                                 " is ignored: only an elastic job would use it");
  }
  if (is_benchmark) {
    make_benchmark(invocation.spec, line.rest);
  } else if (!line.rest.empty()) {
    invocation.spec.command = std::move(line.rest);
  }
  take_assignments(invocation.spec);
  return invocation;
}

}  // namespace hvd
