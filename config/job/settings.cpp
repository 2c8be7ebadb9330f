#include "config/job/settings.h"

#include <algorithm>
#include <climits>

#include "config/job/job_options.h"
#include "config/options/value_types.h"

namespace hvd {
namespace {

using Type = SettingType;
using Text = const std::string&;

// This timeline is no file: the script names one when it starts the timeline.
constexpr const char* kDynamicTimeline = "DYNAMIC";

std::string parse_number(Text text, bool is_fraction) {
  const double value = parse_real(text).value_or(-1);
  if (value < 0 || (is_fraction && value > 1)) {
    reject("expected a number ", is_fraction ? "from 0 to 1" : "of 0 or more", ", not ",
           in_quotes(text));
  }
  return all_digits(cat(value)) ? cat(value, ".0") : cat(value);  // Python prints it so.
}

std::string parse_log_level(Text text) {
  const std::vector<std::string> levels{"TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"};
  const auto found = std::ranges::find(levels, lower_case(text), lower_case);
  if (found == levels.end()) reject("expected one of ", join(levels), ", not ", in_quotes(text));
  return *found;
}

std::string read_setting(Type type, const OptionInput& input) {
  if (type == Type::toggle || type == Type::negated_toggle) return to_yaml(boolean_of(input.node));
  return input.node.read("a single value", [&](Text text) {
    if (type == Type::integer || type == Type::megabytes) return cat(parse_count(text, 0, INT_MAX));
    if (type == Type::level) return parse_log_level(text);
    if (type != Type::path) return parse_number(text, type == Type::fraction);
    // Workers open a relative path from their directory, but a job file's starts at the file.
    const bool resolves = input.source == Source::file && text != kDynamicTimeline;
    return resolves ? resolve_path(text, input.folder) : text;
  });
}

OptionValue describe(Type type) {
  if (type == Type::toggle || type == Type::negated_toggle) return {"", "boolean"};
  if (type == Type::integer || type == Type::megabytes) return {"N", cat("integer 0 ", INT_MAX)};
  if (type == Type::path) return {"FILE", "text"};
  if (type == Type::level) return {"LEVEL", "level"};
  return {"N", type == Type::real ? "real" : "fraction"};
}

std::string to_variable(Type type, Text value) {
  if (type == Type::toggle) return value == "true" ? "1" : "0";
  if (type == Type::negated_toggle) return value == "true" ? "0" : "1";
  return type == Type::megabytes ? cat(parse_integer(value).value() << 20) : value;
}

}  // namespace

Option setting(JobSpec& spec, SettingType type, std::vector<std::string> flags, const char* key,
               const char* variable, const Option::Traits& traits, const char* help) {
  Option row{
      std::move(flags), key, describe(type), help ? help : cat("Sets ", variable), "", traits};
  row.value.set = [&spec, type, key](const OptionInput& input) {
    spec.settings[key] = read_setting(type, input);
  };
  row.value.format = [&spec, type, key] {
    std::string value = value_of(spec.settings, key);
    if (type != Type::path || value.empty()) return value;
    return yaml_quote(value == kDynamicTimeline ? value : resolve_path(value, spec.workdir));
  };
  if (row.value.placeholder.empty() && row.traits.negations.empty()) {
    row.traits.negations = {"--no-" + row.flags[0].substr(2)};
  }
  row.traits.horovod = true;
  row.traits.worker_variable = variable;
  row.traits.to_worker_variable = [type](Text value) { return to_variable(type, value); };
  return row;
}

Environment settings_environment(const std::map<std::string, std::string>& values) {
  Environment variables;
  for (const auto& [key, value] : values) {
    const Options& options = default_job_options();
    const Option::Traits& traits = std::ranges::find(options, key, &Option::key)->traits;
    const std::string needed = value_of(values, traits.needs_key);
    if (!traits.needs_key.empty() && (needed.empty() || needed == "false")) continue;
    variables[traits.worker_variable] = traits.to_worker_variable(value);
  }
  return variables;
}

}  // namespace hvd
