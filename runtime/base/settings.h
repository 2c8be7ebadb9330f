#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "runtime/base/clock.h"

namespace hvd {

// The sizes in which data moves. They affect speed, and never a result.
struct Tuning {
  // This much passes through shared memory between two barriers. The limit is max_shm_chunk_bytes.
  size_t shm_chunk_bytes = size_t{256} << 10;
  // A reduction puts this much on one connection in one pipeline step.
  size_t network_chunk_bytes = size_t{512} << 10;
};

// The records in which data crosses between nodes. All ranks must have the same.
struct RecordLimits {
  size_t payload_bytes = size_t{128} << 10;
  // A link keeps about this much at most to send it again, and as much that it has read ahead.
  size_t window_bytes = size_t{8} << 20;
  // That is at most 128 GiB, a third of what TLS 1.3 allows a key of AES-GCM.
  uint64_t records_per_key = uint64_t{1} << 20;
};

// HOROVOD_AUTOTUNE, and its _WARMUP_SAMPLES, _STEPS_PER_SAMPLE and _BAYES_OPT_MAX_SAMPLES.
struct Autotune {
  bool enabled = false;
  size_t warmup_samples = 3;
  size_t steps_per_sample = 10;
  size_t max_samples = 20;
};

// Everything configurable in the runtime, read once for each hvd_init.
struct Settings {
  // HOROVOD_FUSION_THRESHOLD: the most bytes of separate operations that run as one.
  size_t fusion_threshold = size_t{128} << 20;
  // HOROVOD_GLOO_TIMEOUT_SECONDS: the limit on making a connection, and on replacing one that has
  // broken or fallen silent. It never limits how long a rank may take to reach an operation.
  Duration failure_timeout = std::chrono::seconds(30);
  // HOROVOD_START_TIMEOUT: without hvdrun's agent, how long init waits for the other ranks.
  Duration start_timeout = std::chrono::minutes(30);
  // HOROVOD_STALL_CHECK_TIME_SECONDS and HOROVOD_STALL_SHUTDOWN_TIME_SECONDS. Zero is never.
  Duration stall_warning = std::chrono::seconds(60);
  Duration stall_shutdown{};
  std::string hold_file;  // HVDRUN_HOLD: see proto/debugging.h.
  // HOROVOD_TIMELINE and HOROVOD_TIMELINE_MARK_CYCLES.
  std::string timeline;
  bool timeline_mark_cycles = false;
  bool launch_ahead = true;  // HVDRUN_LAUNCH_AHEAD: see engine/negotiation/launch_ahead.h.
  bool encrypt = true;  // HVDRUN_ENCRYPT. Without it, data between nodes is still authenticated.
  Autotune autotune;
  std::string autotune_log;  // HOROVOD_AUTOTUNE_LOG.

  // The environment does not set these. Tests shrink them so that small inputs take the long paths.
  Tuning tuning;
  RecordLimits records;
  size_t max_shm_chunk_bytes = size_t{1} << 20;
  size_t network_staging_bytes = size_t{12} << 20;
  size_t mailbox_bytes = size_t{16} << 10;

  // Throws if a variable cannot be read, naming it.
  static Settings from_environment();
};

// As in Horovod, a flag is on when its value starts with a positive integer.
bool environment_flag(const char* name);

// Returns the value of the variable, or "" if it is not set.
std::string environment_text(const char* name);

}  // namespace hvd
