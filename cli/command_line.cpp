#include "cli/command_line.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <filesystem>

#include <CLI/CLI.hpp>

#include "cli/argument_parser.h"
#include "common/strings.h"
#include "config/text/values.h"

namespace hvd {
namespace {

constexpr const char* kExamples = R"(Examples:
  hvdrun -np 4 python train.py                     four ranks on this machine
  hvdrun -np 8 -H a:4,b:4 python train.py          two hosts, through ssh
  hvdrun -H a,b python train.py                    one rank for each GPU
  hvdrun python train.py                           inside a Slurm, PBS, LSF or SGE job
  hvdrun -np 4 --min-np 2 python train.py          elastic: go on when a worker dies
  hvdrun job.yaml -np 2                            a job file, with one value overridden
  hvdrun check -H a,b python train.py              find what would stop that job
  hvdrun bench -H a:4,b:4                          latency and bus bandwidth of those hosts
  hvdrun --detach --name resnet job.yaml           then: hvdrun status resnet

Every word from COMMAND on reaches it unchanged. The exit status is that of the first rank to
fail, 2 for a usage error, or 125 if the launcher itself fails.)";

// CLI11 shows every spelling but those such as -np, which it cannot hold.
class HelpFormatter : public CLI::Formatter {
 public:
  explicit HelpFormatter(const std::vector<Subcommand>& subcommands) : subcommands_(subcommands) {}

 private:
  std::string make_usage(const CLI::App*, std::string name) const override {
    std::string others;
    for (const Subcommand& each : subcommands_) others += cat("  ", name, ' ', each.usage(), '\n');
    return cat("\nUsage:\n  ", name, " [OPTIONS] [--] COMMAND...\n  ", name,
               " JOB.yaml [OPTIONS]\n  ", name, " check [OPTIONS] [JOB.yaml | COMMAND...]\n  ",
               name, " bench [OPTIONS] [JOB.yaml] [-- --help | BENCHMARK OPTIONS]\n", others);
  }
  std::string make_option_name(const CLI::Option* option, bool) const override {
    return option->get_type_name();
  }
  std::string make_option_opts(const CLI::Option*) const override { return ""; }

  const std::vector<Subcommand>& subcommands_;
};

void declare_options(CLI::App& app, const std::function<bool(const Option&)>& wanted) {
  app.set_help_flag();
  std::multimap<std::string, CLI::Option*> exclusive;
  for (const Option& option : all_options()) {
    if (!wanted(option)) continue;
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
  declare_options(app, [&](const Option& option) {
    return std::ranges::count(options, &option, &Spelled::option) > 0;
  });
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

// As in Horovod, zero counts as not given.
void take_timeout(const char* variable, double& timeout) {
  const char* text = std::getenv(variable);
  if (text == nullptr) return;
  const double seconds = prefix_errors(variable, [&] { return parse_duration(text); });
  if (seconds > 0) timeout = std::max(seconds, kMinTimeout);
}

bool take_word(std::vector<std::string>& words, const std::string& word) {
  if (words.empty() || words[0] != word) return false;
  words.erase(words.begin());
  return true;
}

// The job's hosts and environment, with our own program in place of its command. That runs in the
// environment that the job activates, else in the one that we are installed in.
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
  CommandLine line = spell_out(words);
  check_for_stray_host(line);
  check_combination(line.options);
  take_timeout("HOROVOD_START_TIMEOUT", invocation.spec.connect.start_timeout);
  take_timeout("HOROVOD_ELASTIC_TIMEOUT", invocation.spec.elastic.timeout);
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
  for (const Spelled& each : line.options) {
    if (each.option->group != kElasticGroup || invocation.spec.elastic.wanted()) continue;
    invocation.notices.push_back(each.option->names[0] +
                                 " is ignored: only an elastic job would use it");
  }
  if (is_benchmark) {
    make_benchmark(invocation.spec, line.command);
  } else if (!line.command.empty()) {
    invocation.spec.command = std::move(line.command);
  }
  take_assignments(invocation.spec);
  return invocation;
}

std::string help_text(const std::string& program, const std::vector<Subcommand>& subcommands) {
  CLI::App app("Starts a data-parallel training job on one machine or many.", program);
  declare_options(app, [](const Option&) { return true; });
  app.formatter(std::make_shared<HelpFormatter>(subcommands))->footer(kExamples);
  app.get_formatter()->column_width(34);
  return app.help();
}

}  // namespace hvd
