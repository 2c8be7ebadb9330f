#include "config/job/job_file.h"

#include "config/job/job_options.h"
#include "config/options/option_file.h"
#include "config/text/text_file.h"

namespace hvd {
namespace {

void read_file(const Options& options, const OptionInput& file, Invocation& invocation) {
  // As in Horovod, this section turns the check on over an inherited variable.
  if (const Yaml* section = file.node.find("stall_check"); section && !section->entries.empty()) {
    invocation.spec.settings["stall_check.enabled"] = "true";
  }
  const auto ignore = [&](const std::string& key, const std::string& notice) {
    // Horovod's older examples have this key, which Horovod itself now passes over.
    if (file.source != Source::horovod_config && key != "hide_timestamp") return false;
    invocation.notices.push_back(notice);
    return true;
  };
  read_keys(options, file, {.ignore = ignore});
}

}  // namespace

void read_job_file(const std::string& path, Invocation& invocation) {
  const Yaml::Ptr root = read_versioned_file(path, "job files", "command: python train.py");
  invocation.spec.workdir = folder_of(path);
  read_file(job_options(invocation), {*root, Source::file, folder_of(path)}, invocation);
  if (const Yaml* elastic = root->find("elastic"); elastic && !invocation.spec.elastic.wanted()) {
    reject(elastic->location, ": an elastic job needs 'discovery_script' or 'min_np'");
  }
}

void read_config_file(const std::string& path, Invocation& invocation) {
  const Yaml::Ptr root = parse_yaml(read_text_file(path), path);
  if (root->kind == Yaml::Kind::null) return;
  Options options = job_options(invocation);
  std::erase_if(options, [](const Option& option) { return option.group != kSettingsGroup; });
  read_file(options, {*root, Source::horovod_config}, invocation);
}

std::string format_job_file(const JobSpec& spec) {
  Invocation invocation{.spec = spec};
  std::vector<std::string> entries = format_keys(job_options(invocation), default_job_options());
  if (!spec.elastic.wanted()) {
    std::erase_if(entries, [](const std::string& entry) { return entry.starts_with("elastic:"); });
  }
  return join(entries, "\n") + '\n';
}

}  // namespace hvd
