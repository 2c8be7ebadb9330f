#include "config/job/settings.h"

#include <algorithm>
#include <climits>

#include "common/strings.h"
#include "config/text/values.h"

namespace hvd {
namespace {

using Type = Setting::Type;

// clang-format off
const std::vector<Setting> kSettings{
    {"params.fusion_threshold_mb", Type::megabytes, "HOROVOD_FUSION_THRESHOLD",
     {"--fusion-threshold-mb"}, "Most MiB in one fused batch of tensors"},
    {"params.cycle_time_ms", Type::real, "HOROVOD_CYCLE_TIME", {"--cycle-time-ms"}},
    {"params.cache_capacity", Type::integer, "HOROVOD_CACHE_CAPACITY", {"--cache-capacity"}},
    {"params.hierarchical_allreduce", Type::toggle, "HOROVOD_HIERARCHICAL_ALLREDUCE",
     {"--hierarchical-allreduce"}, "", {"--no-hierarchical-allreduce"}},
    {"params.hierarchical_allgather", Type::toggle, "HOROVOD_HIERARCHICAL_ALLGATHER",
     {"--hierarchical-allgather"}, "", {"--no-hierarchical-allgather"}},
    {"params.torus_allreduce", Type::toggle, "HOROVOD_TORUS_ALLREDUCE",
     {"--torus-allreduce"}, "", {"--no-torus-allreduce"}},
    {"autotune.enabled", Type::toggle, "HOROVOD_AUTOTUNE",
     {"--autotune"}, "", {"--no-autotune"}, "autotune.enabled"},
    {"autotune.log_file", Type::path, "HOROVOD_AUTOTUNE_LOG",
     {"--autotune-log-file"}, "", {}, "autotune.enabled"},
    {"autotune.warmup_samples", Type::integer, "HOROVOD_AUTOTUNE_WARMUP_SAMPLES",
     {"--autotune-warmup-samples"}, "", {}, "autotune.enabled"},
    {"autotune.steps_per_sample", Type::integer, "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE",
     {"--autotune-steps-per-sample"}, "", {}, "autotune.enabled"},
    {"autotune.bayes_opt_max_samples", Type::integer, "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES",
     {"--autotune-bayes-opt-max-samples"}, "", {}, "autotune.enabled"},
    {"autotune.gaussian_process_noise", Type::fraction, "HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE",
     {"--autotune-gaussian-process-noise"}, "", {}, "autotune.enabled"},
    {"timeline.filename", Type::path, "HOROVOD_TIMELINE",
     {"--timeline-filename"}, "Write a timeline of the operations to this file"},
    {"timeline.mark_cycles", Type::toggle, "HOROVOD_TIMELINE_MARK_CYCLES",
     {"--timeline-mark-cycles"}, "", {"--no-timeline-mark-cycles"}, "timeline.filename"},
    {"stall_check.enabled", Type::negated_toggle, "HOROVOD_STALL_CHECK_DISABLE",
     {"--stall-check"}, "Report operations that some ranks never start", {"--no-stall-check"}},
    {"stall_check.warning_time_seconds", Type::integer, "HOROVOD_STALL_CHECK_TIME_SECONDS",
     {"--stall-check-warning-time-seconds"}, "Seconds until a stall is reported"},
    {"stall_check.shutdown_time_seconds", Type::integer, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
     {"--stall-check-shutdown-time-seconds"}, "Seconds until a stall ends the job; 0 is never"},
    {"library_options.mpi_threads_disable", Type::toggle, "HOROVOD_MPI_THREADS_DISABLE",
     {"--mpi-threads-disable"}, "", {"--no-mpi-threads-disable"}},
    {"library_options.num_nccl_streams", Type::integer, "HOROVOD_NUM_NCCL_STREAMS",
     {"--num-nccl-streams"}},
    {"library_options.thread_affinity", Type::integer, "HOROVOD_THREAD_AFFINITY",
     {"--thread-affinity"}},
    {"library_options.gloo_timeout_seconds", Type::integer, "HOROVOD_GLOO_TIMEOUT_SECONDS",
     {"--gloo-timeout-seconds"}},
    {"logging.level", Type::log_level, "HOROVOD_LOG_LEVEL",
     {"--log-level"}, "TRACE, DEBUG, INFO, WARNING, ERROR or FATAL"},
    {"logging.with_timestamp", Type::negated_toggle, "HOROVOD_LOG_HIDE_TIME",
     {"--log-with-timestamp", "--no-log-hide-timestamp"}, "",
     {"--log-without-timestamp", "--log-hide-timestamp"}},
};
// clang-format on

std::string exported(const Setting& setting, const std::string& value) {
  if (setting.is_toggle()) return (value == "true") == (setting.type == Type::toggle) ? "1" : "0";
  if (setting.type == Type::megabytes) return cat(parse_integer(value).value() << 20);
  return value;
}

}  // namespace

std::string Setting::parse(const std::string& text) const {
  if (type == Type::integer || type == Type::megabytes) return cat(parse_count(text, 0, INT_MAX));
  if (type == Type::real || type == Type::fraction) {
    const double value = parse_real(text).value_or(-1);
    if (value < 0 || (type == Type::fraction && value > 1)) {
      reject("expected a number ", type == Type::real ? "of 0 or more" : "from 0 to 1", ", not ",
             in_quotes(text));
    }
    return all_digits(cat(value)) ? cat(value, ".0") : cat(value);  // As Python prints it.
  }
  if (type == Type::log_level) {
    const std::vector<std::string> levels{"TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"};
    const auto found = std::ranges::find(levels, lower_case(text), lower_case);
    if (found == levels.end()) reject("expected one of ", join(levels), ", not ", in_quotes(text));
    return *found;
  }
  return text;
}

const std::vector<Setting>& all_settings() {
  return kSettings;
}

Environment settings_environment(const std::map<std::string, std::string>& values) {
  Environment variables;
  for (const Setting& setting : kSettings) {
    const std::string needed = value_of(values, setting.needs);
    if (!values.contains(setting.path)) continue;
    if (!setting.needs.empty() && (needed.empty() || needed == "false")) continue;
    variables[setting.variable] = exported(setting, values.at(setting.path));
  }
  return variables;
}

}  // namespace hvd
