// Horovod's tuning settings. Each is a flag, a key of a job or configuration file, and in the end a
// variable for the workers.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/process.h"

namespace hvd {

struct Setting {
  enum class Type {
    toggle,
    negated_toggle,  // The variable is 1 when the setting is false.
    integer,
    megabytes,
    real,
    fraction,
    path,
    log_level,
  };

  std::string path;  // "section.key" in a file.
  Type type;
  std::string variable;
  std::vector<std::string> flags;
  std::string help;
  std::vector<std::string> negations;  // A toggle's flags that make it false.
  std::string needs;                   // The setting without which this one is not exported.

  [[nodiscard]] bool is_toggle() const {
    return type == Type::toggle || type == Type::negated_toggle;
  }
  // Checks a value, and returns it as JobSpec::settings holds it. Toggles are "true" or "false".
  [[nodiscard]] std::string parse(const std::string& text) const;
};

const std::vector<Setting>& all_settings();

Environment settings_environment(const std::map<std::string, std::string>& values);

}  // namespace hvd
