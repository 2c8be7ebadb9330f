// The types of Horovod's tuning settings. A setting is an option whose value the launcher only
// checks, keeps as text in JobSpec::settings, and passes to the workers in a variable.
#pragma once

#include <map>
#include <string>

#include "config/options/option.h"

namespace hvd {

// The variable of a negated toggle is 1 when the setting is false, and that of megabytes is bytes.
enum class SettingType { toggle, negated_toggle, integer, megabytes, real, fraction, path, level };

// Returns a setting's row. Unless it has negations, a toggle gets one that starts with --no-.
Option setting(JobSpec& spec, SettingType type, std::vector<std::string> flags, const char* key,
               const char* variable, const Option::Traits& traits = {}, const char* help = nullptr);

Environment settings_environment(const std::map<std::string, std::string>& values);

}  // namespace hvd
