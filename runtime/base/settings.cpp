#include "runtime/base/settings.h"

#include <cstdlib>
#include <optional>

#include "common/error.h"
#include "common/strings.h"
#include "proto/debugging.h"

namespace hvd {
namespace {

std::optional<double> environment_number(const char* name) {
  const std::string text = environment_text(name);
  if (text.empty()) return std::nullopt;
  const std::optional<double> value = parse_real(trim(text));
  if (!value || !(*value >= 0)) {
    fail(ErrorKind::invalid_argument, name, " must be a number that is not negative, not '", text,
         "'");
  }
  return value;
}

void read_seconds(const char* name, Duration& setting) {
  if (const auto seconds = environment_number(name)) setting = from_seconds(*seconds);
}

// Zero counts as not given.
void read_timeout(const char* name, Duration& setting) {
  if (const double seconds = environment_number(name).value_or(0); seconds > 0) {
    setting = from_seconds(seconds);
  }
}

void read_count(const char* name, size_t& setting) {
  if (const auto count = environment_number(name)) {
    setting = static_cast<size_t>(std::min(*count, 1e18));
  }
}

Autotune read_autotune() {
  Autotune autotune{environment_flag("HOROVOD_AUTOTUNE")};
  if (!autotune.enabled) return autotune;
  read_count("HOROVOD_AUTOTUNE_WARMUP_SAMPLES", autotune.warmup_samples);
  read_count("HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE", autotune.steps_per_sample);
  read_count("HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES", autotune.max_samples);
  if (autotune.steps_per_sample == 0) {
    fail(ErrorKind::invalid_argument, "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE must be at least 1");
  }
  return autotune;
}

}  // namespace

std::string environment_text(const char* name) {
  const char* text = std::getenv(name);
  return text != nullptr ? text : "";
}

bool environment_flag(const char* name) {
  return std::strtol(environment_text(name).c_str(), nullptr, 10) > 0;
}

Settings Settings::from_environment() {
  Settings settings;
  read_count("HOROVOD_FUSION_THRESHOLD", settings.fusion_threshold);
  read_timeout("HOROVOD_GLOO_TIMEOUT_SECONDS", settings.failure_timeout);
  read_timeout("HOROVOD_START_TIMEOUT", settings.start_timeout);
  read_seconds("HOROVOD_STALL_CHECK_TIME_SECONDS", settings.stall_warning);
  read_seconds("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", settings.stall_shutdown);
  if (environment_flag("HOROVOD_STALL_CHECK_DISABLE")) {
    settings.stall_warning = settings.stall_shutdown = Duration::zero();
  }
  settings.hold_file = environment_text(debugging::kHoldVariable);
  settings.timeline = environment_text("HOROVOD_TIMELINE");
  settings.timeline_mark_cycles = environment_flag("HOROVOD_TIMELINE_MARK_CYCLES");
  settings.launch_ahead = environment_number("HVDRUN_LAUNCH_AHEAD").value_or(1) != 0;
  settings.encrypt = environment_number("HVDRUN_ENCRYPT").value_or(1) != 0;
  settings.autotune = read_autotune();
  settings.autotune_log = environment_text("HOROVOD_AUTOTUNE_LOG");
  return settings;
}

}  // namespace hvd
