#include <algorithm>

#include "common/strings.h"
#include "config/job/job_file.h"
#include "config/job/settings.h"
#include "config/text/yaml.h"

namespace hvd {
namespace {

// "key: value" lines. A key without a value is left out.
using Fields = std::vector<std::pair<std::string, std::string>>;

std::string text(const std::string& value) {
  return value.empty() ? "" : yaml_quote(value);
}

std::string number(int value) {
  return value == 0 ? "" : cat(value);
}

std::string boolean(std::optional<bool> value) {
  if (!value) return "";
  return *value ? "true" : "false";
}

std::string list(std::vector<std::string> items) {
  std::ranges::transform(items, items.begin(), yaml_quote);
  return items.empty() ? "" : cat('[', join(items), ']');
}

std::vector<std::string> lines_of(const Fields& fields) {
  std::vector<std::string> lines;
  for (const auto& [key, value] : fields) {
    if (!value.empty()) lines.push_back(cat(key, value.starts_with('\n') ? ":" : ": ", value));
  }
  return lines;
}

std::string section(const Fields& fields) {
  std::string block;
  for (const std::string& line : lines_of(fields)) block += "\n  " + line;
  return block;
}

std::string hosts_of(const JobSpec& spec) {
  std::string block;
  for (const Host& host : spec.hosts) {
    const Fields fields{{"name", text(host.name)},
                        {"slots", number(host.slots.value_or(0))},
                        {"user", text(host.user)},
                        {"port", number(host.port)},
                        {"gpus", list(host.gpus)}};
    block += cat("\n  - {", join(lines_of(fields)), '}');
  }
  return block;
}

std::string elastic_of(const JobSpec& spec) {
  const JobSpec::Elastic& elastic = spec.elastic;
  if (!elastic.wanted()) return "";
  const auto& range = elastic.cooldown;
  return section(
      {{"discovery_script", text(elastic.discovery_script)},
       {"min_np", number(elastic.min_np.value_or(0))},
       {"max_np", number(elastic.max_np.value_or(0))},
       {"slots_per_host", number(spec.slots_per_host.value_or(0))},
       {"timeout", cat(elastic.timeout)},
       {"reset_limit", elastic.reset_limit ? cat(*elastic.reset_limit) : ""},
       {"cooldown_range", range ? cat('[', range->shortest, ", ", range->longest, ']') : ""}});
}

void add_settings(const JobSpec& spec, Fields& fields) {
  for (const Setting& setting : all_settings()) {
    if (!spec.settings.contains(setting.path)) continue;
    std::string value = spec.settings.at(setting.path);
    if (setting.type == Setting::Type::path && !value.empty()) {
      // Workers open it from their directory, and a job file's paths start from the file's.
      value = text(value == "DYNAMIC" ? value : resolve_path(value, spec.workdir));
    }
    const auto parts = split(setting.path, '.');
    if (fields.back().first != parts[0]) fields.emplace_back(parts[0], "");
    fields.back().second += section({{parts[1], value}});
  }
}

}  // namespace

std::string format_job_file(const JobSpec& spec) {
  Fields variables;
  for (const auto& [name, value] : spec.env) {
    variables.emplace_back(yaml_quote(name), yaml_quote(value));
  }
  const PortRange& ports = spec.network.ports;
  Fields fields{
      {"version", "1"},
      {"name", text(spec.name)},
      {"command", list(spec.command)},
      {"np", number(spec.np.value_or(0))},
      {"hosts", hosts_of(spec)},
      {"oversubscribe", spec.oversubscribe ? "" : "false"},
      {"bind", spec.bind ? "true" : ""},
      {"elastic", elastic_of(spec)},
      {"workdir", text(spec.workdir)},
      {"env", section(variables)},
      {"torch_env", boolean(spec.torch_env)},
      {"software", section({{"conda", text(spec.software.conda)},
                            {"venv", text(spec.software.venv)},
                            {"expect", text(spec.software.expect)}})},
      {"connect", section({{"via", via_name(spec.connect.via)},
                           {"port", number(spec.connect.port)},
                           {"identity_file", text(spec.connect.identity_file)},
                           {"credentials", text(spec.connect.credentials)},
                           {"command", list(spec.connect.command)},
                           {"remote_hvdrun", text(spec.connect.remote_hvdrun)},
                           {"start_timeout", cat(spec.connect.start_timeout)}})},
      {"network",
       section({{"interfaces", list(spec.network.interfaces)},
                {"port_range", ports.first == 0 ? "" : cat(ports.first, '-', ports.last)}})},
      {"output", section({{"directory", text(spec.output.directory)},
                          {"timestamps", spec.output.timestamps ? "true" : ""},
                          {"prefix", spec.output.prefix ? "" : "false"},
                          {"ranks", text(join(spec.output.ranks, ","))}})},
      {"restarts", number(spec.restarts)},
      {"grace_period", cat(spec.grace_period)},
      {"failure_timeout", cat(spec.failure_timeout)},
  };
  add_settings(spec, fields);
  return join(lines_of(fields), "\n") + '\n';
}

}  // namespace hvd
