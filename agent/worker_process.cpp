#include "agent/worker_process.h"

#include <algorithm>

#include "agent/gpus.h"
#include "common/error.h"
#include "common/strings.h"
#include "proto/variables.h"

namespace hvd {
namespace {

// The defaults that each attempt has its own values for.
constexpr const char* kOfAttempt[] = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"};

// The worker sees only its own GPU, and so takes the first.
void use_virtual_local_rank(WorkerProcess& process, int local_rank) {
  Environment& environment = process.common.environment;
  const std::vector<std::string> visible = split_list(value_of(environment, kVisibleGpus));
  if (environment.contains(kVisibleGpus) && local_rank >= std::ssize(visible)) {
    fail(ErrorKind::system, "--virtual-local-rank needs a GPU for each rank, but ", kVisibleGpus,
         " names ", visible.size());
  }
  environment[kVisibleGpus] = visible.empty() ? cat(local_rank) : visible[local_rank];
  process.set_own("LOCAL_RANK", "0");
}

}  // namespace

void WorkerProcess::set_own(const std::string& name, const std::string& value) {
  common.environment.erase(name);
  own[name] = value;
}

ProcessSpec WorkerProcess::whole() const {
  ProcessSpec process = common;
  process.environment.insert(own.begin(), own.end());
  return process;
}

WorkerProcess worker_process(const pb::Prepare& request, const Preparation& prepared,
                             const pb::Start& start, const pb::Start::Worker& entry) {
  WorkerProcess process{.common = prepared.process};
  Environment& environment = process.common.environment;
  environment.merge(with_variables(start.defaults()));
  for (const char* name : kOfAttempt) process.own.insert(environment.extract(name));
  for (const auto& [name, value] : with_variables(entry.variables())) process.set_own(name, value);
  int threads = threads_per_worker(prepared.processors, start.max_local_workers());
  if (start.bind()) {
    const CpuSet cpu_set = cpu_set_of(prepared.processors, prepared.near_gpu, entry.local_rank(),
                                      start.max_local_workers());
    threads = std::min(threads, cpu_set.cores);
    process.cpus = cpu_set.cpus;
  }
  const std::string& asked = environment.emplace("OMP_NUM_THREADS", cat(threads)).first->second;
  // OpenMP's threads spin while they wait, so many of them on few CPUs would hardly advance.
  const bool fits_share = parse_integer(asked).value_or(1) <= std::ssize(prepared.share);
  if (!start.bind() && fits_share) process.cpus = prepared.share;
  if (request.virtual_local_rank()) use_virtual_local_rank(process, entry.local_rank());
  return process;
}

}  // namespace hvd
