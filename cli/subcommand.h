// A subcommand that takes none of a job's options, and how its words are read.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "config/text/values.h"
#include "launcher/policy/outcome.h"

namespace hvd {

struct Arguments {
  std::map<std::string, std::string> given;  // By a flag's last name. A switch has no text.
  std::string operand;

  [[nodiscard]] bool has(const std::string& flag) const { return given.contains(flag); }
  // Hands the flag's value, if it was given, to `use`, whose errors then name the flag.
  void with(const std::string& flag, const std::function<void(const std::string&)>& use) const {
    if (has(flag)) prefix_errors(flag, [&] { use(given.at(flag)); });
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

// `words` are those after its name. Nothing if they ask for its help.
std::optional<Arguments> parse_arguments(const Subcommand& subcommand,
                                         const std::vector<std::string>& words);

}  // namespace hvd
