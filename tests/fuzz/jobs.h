// What holds for a job, whether a file or the command line describes it.
#pragma once

#include "common/strings.h"
#include "config/job_file.h"
#include "config/settings.h"
#include "config/values.h"
#include "tests/fuzz/hosts.h"

namespace hvd::fuzz {

// What --dry-run prints is a job file, and describes the same job.
inline void require_round_trip(JobSpec spec) {
  // The fuzzer would spend its time on long ranges.
  if (spec.hosts.size() > 100 || spec.output.ranks.size() > 500) return;
  require_usable(spec.hosts);
  // Reading a job file settles these.
  if (spec.workdir.empty()) spec.workdir = resolve_path(".");
  if (!spec.connect.command.empty()) {
    spec.connect.command[0] = resolve_name_or_path(spec.connect.command[0]);
    if (spec.connect.via == Via::unset) spec.connect.via = Via::command;
  }
  for (const Setting& setting : all_settings()) {
    const std::string value = value_of(spec.settings, setting.path);
    if (value.empty()) continue;
    if (setting.path.starts_with("stall_check")) spec.settings.emplace("stall_check.enabled", "true");
    if (setting.type == Setting::Type::path && value != "DYNAMIC") {
      spec.settings[setting.path] = resolve_path(value);
    }
  }

  const std::string text = format_job_file(spec);
  JobSpec again;
  std::vector<std::string> notices;
  surely(text, [&] { read_job_file(scratch_file("again.yaml", text), again, notices); });
  require(again.command == spec.command && again.env == spec.env && again.hosts == spec.hosts &&
              format_job_file(again) == text,
          "this job:\n", text, "is read as:\n", format_job_file(again));
}

}  // namespace hvd::fuzz
