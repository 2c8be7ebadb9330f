// The subcommands that take none of a job's options, as one table that parsing, --help and
// completion all read.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "config/values.h"
#include "launcher/outcome.h"

namespace hvd {

struct Arguments {
  std::map<std::string, std::string> given;  // By a flag's last name. A switch has no text.
  std::string operand;

  [[nodiscard]] bool has(const std::string& flag) const { return given.contains(flag); }
  // Hands the flag's value, if it was given, to `use`, whose errors then name the flag.
  void with(const std::string& flag, const std::function<void(const std::string&)>& use) const {
    if (has(flag)) explain(flag, [&] { use(given.at(flag)); });
  }
};

struct Subcommand {
  struct Flag {
    std::vector<std::string> names;
    std::string value;  // "N", "FILE"; empty for a switch.
    std::string help;
  };

  std::string name;
  std::string operand;  // "DIR" if it needs one, "[JOB]" if it may have one.
  std::string summary;
  std::vector<Flag> flags;
  std::function<Outcome(const Arguments&)> run;

  // "credentials [OPTIONS] DIR".
  [[nodiscard]] std::string usage() const;
};

const std::vector<Subcommand>& all_subcommands();
// Null if that word is no subcommand.
const Subcommand* find_subcommand(const std::string& word);
// `words` are those after its name.
Outcome run_subcommand(const Subcommand& subcommand, const std::vector<std::string>& words);

}  // namespace hvd
