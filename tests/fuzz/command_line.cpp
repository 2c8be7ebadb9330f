// The command line, with a word on each line of the input, and the shell's way of splitting words.
// Nothing is run or looked up: parsing ends in a description of the job.
#include "cli/command_line.h"

#include "cli/subcommand.h"
#include "common/strings.h"
#include "tests/fuzz/jobs.h"

namespace hvd::fuzz {
namespace {

void job(const std::string& text) {
  static const std::string files[] = {
      scratch_file("hosts", "a slots=2\nb\n"),
      scratch_file("config.yaml", "params: {cycle_time_ms: 2}\nautotune: {enabled: true}\n"),
      scratch_file("job.yaml", "command: python train.py\nhosts: [c:2]\nsoftware: {conda: x}\n"),
      scratch_file("elastic.yaml", "command: [x]\nelastic: {discovery_script: cat hosts}\n")};
  const JobSpec spec = parse_command_line(split(up_to_nul(text), '\n')).spec;
  // A job file cannot hold words that are not UTF-8.
  if (!contains(normalise_text(' ' + up_to_nul(text)), "\uFFFD")) require_round_trip(spec);
}

// Whatever follows the options reaches the program unchanged.
void command(const std::string& text) {
  const std::vector<std::string> words = split("python\n" + up_to_nul(text), '\n');
  std::vector<std::string> line{"-np", "2"};
  line.insert(line.end(), words.begin(), words.end());
  require(surely(text, [&] { return parse_command_line(line); }).spec.command == words,
          "the command has changed");
}

void subcommand(const std::string& text) {
  const Subcommand logs{
      "logs",
      "JOB",
      "",
      {{{"-f", "--follow"}}, {{"--ranks"}, "", {"LIST"}}, {{"-n", "--tail"}, "", {"N"}}}};
  const auto arguments = logs.parse(split(up_to_nul(text), '\n'));
  if (!arguments) return;
  std::vector<std::string> plain;
  for (const auto& [flag, value] : arguments->values) {
    plain.push_back(flag == "--follow" ? flag : cat(flag, '=', value));
  }
  plain.insert(plain.end(), {"--", arguments->operand});
  const auto again = surely(text, [&] { return logs.parse(plain); });
  require(again && again->values == arguments->values && again->operand == arguments->operand,
          "the arguments change when they are spelled out");
}

void shell(const std::string& text) {
  const std::vector<std::string> lines = split(text, '\n');
  for (const auto& words : {lines, std::vector{text}}) {
    require(surely(text, [&] { return shell_split(shell_join(words)); }) == words,
            "words change when they are quoted and split");
  }
  shell_split(text);
}

}  // namespace

Forms forms() {
  return {{"job", job}, {"command", command}, {"subcommand", subcommand}, {"shell", shell}};
}

}  // namespace hvd::fuzz
