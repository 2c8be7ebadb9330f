// A subcommand that takes none of a job's options.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "config/options/option.h"
#include "launcher/policy/outcome.h"

namespace hvd {

struct SubcommandArguments {
  std::map<std::string, std::string> values;  // By the option's last flag.
  std::string operand;

  [[nodiscard]] bool has(const std::string& flag) const { return values.contains(flag); }
  // Hands the flag's value, if it was given, to `use`, whose errors then name the flag.
  void with(const std::string& flag, const std::function<void(const std::string&)>& use) const {
    if (has(flag)) prefix_errors(flag, [&] { use(values.at(flag)); });
  }
};

struct Subcommand {
  std::string name;
  std::string operand;  // "DIR" if it needs one, "[JOB]" if it may have one.
  std::string summary;
  Options options;  // These only describe the flags; `run` reads the values.
  std::function<Outcome(const SubcommandArguments&)> run;

  // Returns, for example, "credentials [OPTIONS] DIR".
  [[nodiscard]] std::string usage() const;
  [[nodiscard]] Options options_with_help() const;
  // `words` follow the subcommand's name. Returns nothing if they ask for its help.
  [[nodiscard]] std::optional<SubcommandArguments> parse(
      const std::vector<std::string>& words) const;
};

}  // namespace hvd
