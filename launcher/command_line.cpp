#include "launcher/command_line.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include <CLI/CLI.hpp>

#include "common/strings.h"
#include "config/values.h"
#include "launcher/spelling.h"
#include "launcher/subcommand.h"

namespace hvd {
namespace {

constexpr const char* kExamples = R"(Examples:
  hvdrun -np 4 python train.py                     four ranks on this machine
  hvdrun -np 8 -H a:4,b:4 python train.py          two hosts, through ssh
  hvdrun -H a,b python train.py                    one rank for each GPU
  hvdrun python train.py                           inside a Slurm, PBS, LSF or SGE job
  hvdrun job.yaml -np 2                            a job file, with one value overridden
  hvdrun check -H a,b python train.py              find what would stop that job
  hvdrun --detach --name resnet job.yaml           then: hvdrun status resnet

Every word from COMMAND on reaches it unchanged. The exit status is that of the first rank to
fail, 2 for a usage error, or 125 if the launcher itself fails.)";

// CLI11 shows every spelling but those such as -np, which it cannot hold.
class HelpFormatter : public CLI::Formatter {
  std::string make_usage(const CLI::App*, std::string name) const override {
    std::string others;
    for (const Subcommand& each : all_subcommands())
      others += cat("  ", name, ' ', each.usage(), '\n');
    return cat("\nUsage:\n  ", name, " [OPTIONS] [--] COMMAND...\n  ", name,
               " JOB.yaml [OPTIONS]\n  ", name, " check [OPTIONS] [JOB.yaml | COMMAND...]\n",
               others);
  }
  std::string make_option_name(const CLI::Option* option, bool) const override {
    return option->get_type_name();
  }
  std::string make_option_opts(const CLI::Option*) const override { return ""; }
};

void declare_options(CLI::App& app) {
  app.set_help_flag();
  std::multimap<std::string, CLI::Option*> exclusive;
  for (const Option& option : all_options()) {
    CLI::Option* declared = app.add_flag(option.names.back());
    declared->description(option.help)->group(option.group);
    declared->type_name(std::string(trim(cat(join(option.names), ' ', option.value))));
    if (option.excludes.empty()) continue;
    const auto [first, last] = exclusive.equal_range(option.excludes);
    for (auto other = first; other != last; ++other) declared->excludes(other->second);
    exclusive.emplace(option.excludes, declared);
  }
}

// Values stay out of CLI11, which would take quotes off some and split others.
void check_combination(const std::vector<Spelled>& options) {
  CLI::App app;
  declare_options(app);
  std::vector<std::string> names;
  names.reserve(options.size());
  for (const Spelled& spelled : options) names.push_back(spelled.option->names.back());
  try {
    app.parse(names);
  } catch (const CLI::ParseError& error) {
    reject(error.what());
  }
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

void check_for_stray_host(const CommandLine& line) {
  if (line.options.empty() || line.command.empty()) return;
  const Spelled& last = line.options.back();
  const std::string& word = line.command[0];
  const bool has_slots = contains(word, ":") && all_digits(word.substr(word.rfind(':') + 1));
  if (last.option->names.back() != "--hosts" || !has_slots) return;
  reject(in_quotes(word),
         " looks like a host, not a command; put a comma between hosts and no blank: ", last.typed,
         ' ', last.value, last.value.ends_with(',') ? "" : ",", word);
}

void take_subcommand(std::vector<std::string>& words, Invocation& invocation) {
  if (words.empty()) return;
  if (words[0] == "bench") {
    reject("this version of hvdrun has no 'bench' command; to run a program of that name, ",
           "write hvdrun -- bench");
  }
  if (words[0] != "check") return;
  invocation.action = Invocation::Action::check;
  words.erase(words.begin());
}

}  // namespace

Invocation parse_command_line(std::vector<std::string> words) {
  Invocation invocation;
  take_subcommand(words, invocation);
  CommandLine line = spell_out(words);
  check_for_stray_host(line);
  check_combination(line.options);
  if (const char* timeout = std::getenv("HOROVOD_START_TIMEOUT")) {
    const double seconds =
        explain("HOROVOD_START_TIMEOUT", [&] { return parse_duration(timeout); });
    if (seconds > 0) invocation.spec.connect.start_timeout = seconds;
  }
  std::ranges::stable_sort(line.options, {}, [](const Spelled& each) { return each.option->pass; });
  for (const auto& [option, typed, value] : line.options) {
    try {
      option->apply(invocation, value);
    } catch (const Error& error) {
      // A message about a file starts with its name.
      if (option->value == "FILE" && contains(error.what(), value)) throw;
      reject(typed, ": ", error.what());
    }
  }
  if (!line.command.empty()) invocation.spec.command = std::move(line.command);
  take_assignments(invocation.spec);
  return invocation;
}

std::string help_text(const std::string& program) {
  CLI::App app("Starts a data-parallel training job on one machine or many.", program);
  declare_options(app);
  app.formatter(std::make_shared<HelpFormatter>())->footer(kExamples);
  app.get_formatter()->column_width(34);
  return app.help();
}

}  // namespace hvd
