// What holds for a job, whether a file or the command line describes it.
#pragma once

#include "common/strings.h"
#include "config/job/job_file.h"
#include "config/text/text_file.h"
#include "config/text/values.h"
#include "tests/fuzz/hosts.h"

namespace hvd::fuzz {

// What --dry-run prints is a job file, and describes the same job.
inline void require_round_trip(JobSpec spec) {
  // The fuzzer would spend its time on long ranges.
  if (spec.hosts.size() > 100 || spec.output.ranks.size() > 500) return;
  require_usable(spec.hosts);
  // Reading a job file settles these.
  if (spec.workdir.empty()) spec.workdir = resolve_path(".");
  for (const auto& [path, value] : std::map(spec.settings)) {
    if (path.starts_with("stall_check")) spec.settings.emplace("stall_check.enabled", "true");
  }

  const std::string text = format_job_file(spec);
  // A job file cannot hold bytes that are not UTF-8, and its reader refuses their replacement.
  if (contains(normalise_text(text), "\uFFFD")) return;
  Invocation invocation;
  const JobSpec& again = invocation.spec;
  surely(text, [&] { read_job_file(scratch_file("again.yaml", text), invocation); });
  require(again.command == spec.command && again.env == spec.env && again.hosts == spec.hosts &&
              format_job_file(again) == text,
          "this job:\n", text, "is read as:\n", format_job_file(again));
}

}  // namespace hvd::fuzz
