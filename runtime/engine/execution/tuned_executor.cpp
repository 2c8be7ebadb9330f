#include "runtime/engine/execution/tuned_executor.h"

#include <fcntl.h>

#include "common/wire.h"
#include "runtime/base/log.h"

namespace hvd {

TunedExecutor::TunedExecutor(ProcessGroup& group, HostExecutor& executor)
    : group_(group),
      executor_(executor),
      tuner_(group.context_id() == 0 ? group.peers().table.autotune : Autotune(),
             group.peers().tuning, group.layout().size() > group.layout().nodes(),
             group.layout().nodes() > 1) {
  const bool is_tuned = group.context_id() == 0 && group.peers().table.autotune.enabled;
  if (!is_tuned || group.layout().group_rank != 0) return;
  if (group.layout().size() == 1)
    log(LogLevel::warning, "a job of one rank has nothing to autotune");
  const std::string& path = group.settings().autotune_log;
  if (path.empty()) return;
  const std::string action = cat("write the autotune log ", path);
  log_ = {::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666), action.c_str()};
  write_log(Autotuner::kLogHeader);
}

void TunedExecutor::write_log(std::string_view lines) {
  if (!log_ || lines.empty() || ::write(log_.get(), lines.data(), lines.size()) >= 0) return;
  log(LogLevel::warning, cat("cannot write the autotune log: ", errno_text(errno)));
  log_.close();
}

void TunedExecutor::run(std::span<Operation* const> batch, size_t bytes) {
  if (!tuner_.searching() || bytes < Autotuner::kMinBatchBytes) {
    return executor_.run_on_host(batch);
  }
  const Time begin = Clock::now();
  executor_.run_on_host(batch);
  elapsed_ += Clock::now() - begin;
  if (!tuner_.count(bytes)) return;

  std::string mine;
  WireWriter(mine).real(std::chrono::duration<double, std::micro>(elapsed_).count());
  elapsed_ = {};
  double slowest = 0;
  for (const std::string& theirs : executor_.exchange(mine)) {
    slowest = std::max(slowest, WireReader(theirs).real());
  }
  write_log(tuner_.measured(slowest));
  const Tuning& tuning = group_.peers().tuning = tuner_.tuning();
  if (tuner_.searching() || group_.layout().group_rank != 0) return;
  log(LogLevel::info,
      cat("autotuning chose chunks of ", tuning.shm_chunk_bytes >> 10, " KiB in shared memory and ",
          tuning.network_chunk_bytes >> 10, " KiB on the network"));
}

}  // namespace hvd
