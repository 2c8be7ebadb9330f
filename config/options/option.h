// An option is one row of a table. The row is its flags, its key in a YAML file, its help, its
// completion, its part of the JSON schema and its line in the docs.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "config/text/yaml.h"

namespace hvd {

enum class Source { flag, variable, file, horovod_config };

// A value that a user gave to an option.
struct OptionInput {
  // The text of a flag or variable is a scalar whose location is that name. A switch is a boolean.
  const Yaml& node;
  Source source;
  std::string folder;     // Relative paths start here. Empty: the current directory.
  bool repeated = false;  // The same flag came earlier on the command line.
};

// An option's type, bound to the field that it sets. value_types.h makes the usual ones.
struct OptionValue {
  std::string placeholder;  // "N" or "FILE". "LO HI" takes two words, and a switch has none.
  std::string type;         // The type of its key in the schema: see scripts/lib/generate.py.
  std::function<void(const OptionInput&)> set;
  std::function<std::string()> format;  // Returns the field as YAML, or nothing to leave it out.
  bool formats_default = false;         // The key is written even if it has its default.

  // Returns a value that also runs `effect` each time that it is set.
  [[nodiscard]] OptionValue then(std::function<void()> effect) const;
};

struct Option {
  // Options apply in this order, so that flags override files.
  enum class Priority { job_file, config_file, flag };

  // What only some options have.
  struct Traits {
    bool horovod = false;   // It is horovodrun's, so its abbreviations win over other options'.
    bool torchrun = false;  // It is torchrun's, so it may have underscores, and abbreviations lose.
    bool hidden = false;    // It is left out of the help, and cannot be abbreviated.
    Priority priority = Priority::flag;
    std::vector<std::string> negations;  // These flags set a switch to false.
    std::string exclusive_group;         // At most one option of a group may be given.
    std::string variable;                // Files and flags override this variable's value.
    std::string details;                 // The docs add this Markdown to `help`.
    // One of Horovod's settings reaches the workers in this variable: see config/job/settings.h.
    std::string worker_variable;
    std::function<std::string(const std::string&)> to_worker_variable;
    std::string needs_key;  // That variable is set only if the setting with this key is on.
  };

  std::vector<std::string> flags;  // The last has two dashes.
  std::string key;                 // "name" or "section.name".
  OptionValue value;
  std::string help;          // The terminal shows it without its backticks.
  std::string default_text;  // The default, in words.
  Traits traits;
  std::string group;  // Its heading in --help.

  // Returns the flags and then the negations.
  [[nodiscard]] std::vector<std::string> all_flags() const;
  // Sets the value from a flag or variable, whose `name` then starts any error.
  void set(const std::string& name, const std::string& text, Source source = Source::flag,
           bool repeated = false) const;
};

using Options = std::vector<Option>;

}  // namespace hvd
