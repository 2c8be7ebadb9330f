#include "agent/sampling/worker_sampler.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <span>

#include "agent/process_tree.h"
#include "common/error.h"
#include "common/io.h"
#include "common/random.h"
#include "common/resource_limits.h"
#include "common/strings.h"
#include "proto/python_state.h"

namespace hvd {
namespace {

using flight_recorder::Buffer;
using flight_recorder::Phase;

constexpr int kRecentOperations = 4;

double seconds(int64_t nanoseconds) {
  return static_cast<double>(nanoseconds) / 1e9;
}

// Subtracts in floating point, because a worker's stray write can put any number in the buffer.
double age(int64_t now, int64_t then) {
  return seconds(now) - seconds(then);
}

void add_thread_state(pid_t process, pid_t thread, pb::WorkerSample& sample) {
  const TaskStatus own(process, thread);
  const TaskStatus status = own.exists() ? own : TaskStatus(process, process);
  sample.set_stopped(status.is_stopped());
  sample.set_uninterruptible(status.is_uninterruptible());
}

void read_operations(const Buffer& buffer, int64_t now, pb::WorkerSample& sample) {
  std::map<uint64_t, pb::WorkerSample::Operation> pending;
  std::map<std::pair<int64_t, uint64_t>, pb::WorkerSample::Operation, std::greater<>> ended;
  for (const flight_recorder::Entry& entry : buffer.entries) {
    const uint64_t number = entry.number.load(std::memory_order_acquire);
    if (number == 0) continue;
    const int64_t ended_at = entry.ended_at.load();
    pb::WorkerSample::Operation operation;
    operation.set_name(entry.name, ::strnlen(entry.name, sizeof entry.name));
    operation.set_set(entry.set);
    operation.set_age(age(now, ended_at != 0 ? ended_at : entry.submitted_at));
    if (const flight_recorder::Wait wait = entry.waits_for; wait <= flight_recorder::Wait::nccl) {
      operation.set_waits_for(static_cast<pb::WorkerSample::Operation::Wait>(wait));
    }
    std::atomic_thread_fence(std::memory_order_acquire);
    if (entry.number.load() != number) continue;  // The seqlock shows a torn read.
    (ended_at == 0 ? pending[number] : ended[{ended_at, number}]) = std::move(operation);
  }
  for (auto& [number, operation] : pending) *sample.add_pending() = std::move(operation);
  for (auto& [when, operation] : ended) {
    if (sample.recent_size() < kRecentOperations) *sample.add_recent() = std::move(operation);
  }
}

void read_link_faults(const Buffer& buffer, pb::WorkerSample& sample) {
  const size_t used = std::min<size_t>(buffer.faulty_hosts, buffer.link_faults.size());
  for (const flight_recorder::LinkFaults& faults : std::span(buffer.link_faults).first(used)) {
    pb::WorkerSample::LinkFaults& added = *sample.add_link_faults();
    added.set_host(faults.host, ::strnlen(faults.host, sizeof faults.host));
    added.set_reconnections(faults.reconnections);
    added.set_corrupt_records(faults.corrupt_records);
  }
}

pb::Usage usage_of(const std::vector<pid_t>& processes, const GpuUsage& gpus) {
  pb::Usage usage;
  for (const pid_t process : processes) {
    const auto [cpu_seconds, resident_bytes] = hvd::usage_of(process);
    usage.set_cpu_seconds(usage.cpu_seconds() + cpu_seconds);
    usage.set_memory(usage.memory() + resident_bytes);
    const auto gpu = gpus.find(process);
    if (gpu != gpus.end() && gpu->second.memory() >= usage.gpu().memory())
      *usage.mutable_gpu() = gpu->second;
  }
  return usage;
}

}  // namespace

WorkerSampler::WorkerSampler() : label_("hvdrun-flight-recorder-" + random_hex(8)) {
  const int recorder_file =
      (files_[flight_recorder::kBufferVariable] = private_memory_file(label_.c_str())).get();
  files_[python_state::kStackVariable] = private_memory_file(python_state::kStackLabel);
  files_[python_state::kStateVariable] = private_memory_file("hvdrun-python-state");
  files_[python_state::kErrorVariable] = private_memory_file("hvdrun-error");
  void* memory = MAP_FAILED;
  if (::ftruncate(recorder_file, sizeof(Buffer)) == 0) {
    memory = ::mmap(nullptr, sizeof(Buffer), PROT_READ | PROT_WRITE, MAP_SHARED, recorder_file, 0);
  }
  if (memory == MAP_FAILED) {
    fail(ErrorKind::system, "cannot make a worker's flight recorder: ",
         errno == ENOMEM ? memory_limit_text() : write_error_text(errno));
  }
  recorder_ = static_cast<Buffer*>(memory);
}

WorkerSampler::~WorkerSampler() {
  ::munmap(recorder_, sizeof(Buffer));
}

std::map<std::string, int> WorkerSampler::files() const {
  std::map<std::string, int> numbers;
  for (const auto& [variable, file] : files_) numbers[variable] = file.get();
  return numbers;
}

void WorkerSampler::transfer_files(pid_t subreaper, const std::map<std::string, int>& numbers) {
  const auto path = [&](const char* variable) {
    return cat("/proc/", subreaper, "/fd/", numbers.at(variable));
  };
  python_ = {.subreaper = subreaper,
             .state_path = path(python_state::kStateVariable),
             .stack_path = path(python_state::kStackVariable)};
  files_.clear();
}

PythonWorker WorkerSampler::python() const {
  PythonWorker worker = python_;
  // The pid may have been reused, or belong to another namespace. Only the worker maps this buffer.
  const pid_t process = recorder_->process;
  if (contains(text_if_readable(cat("/proc/", process, "/maps")), label_)) {
    worker.process = process;
    worker.thread = recorder_->thread;
  }
  return worker;
}

pb::Progress WorkerSampler::progress() const {
  const flight_recorder::Progress& recorded = recorder_->progress;
  const int64_t now =
      std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  const auto age_of = [now](int64_t then) {
    return then == 0 ? 0 : std::max(age(now, then), 1e-6);
  };
  pb::Progress progress;
  progress.set_steps(recorded.steps);
  progress.set_first_step_age(age_of(recorded.first_step_at));
  progress.set_last_step_age(age_of(recorded.last_step_at));
  progress.set_save_age(age_of(recorded.saved_at));
  progress.set_blocked(seconds(recorded.blocked));
  return progress;
}

pb::WorkerSample WorkerSampler::take_sample(const GpuUsage& gpus) const {
  pb::WorkerSample sample;
  const std::vector<pid_t> processes = descendants_of(python_.subreaper);
  if (!processes.empty()) *sample.mutable_usage() = usage_of(processes, gpus);
  *sample.mutable_progress() = progress();
  const int64_t now = flight_recorder::now();
  sample.set_clock(seconds(now));
  const Phase phase = recorder_->phase;
  if (phase == Phase::before_init || phase > Phase::shut_down) return sample;
  sample.set_phase(static_cast<pb::WorkerSample::Phase>(phase));
  sample.set_pid(recorder_->process);
  sample.set_phase_age(age(now, recorder_->phase_since));
  sample.set_operations(recorder_->ended);
  const int64_t waited = recorder_->waited;
  const int64_t since = recorder_->waiting_since;
  sample.set_waited(seconds(waited) + (since != 0 ? age(now, since) : 0));
  for (const uint64_t context_id : recorder_->sets) {
    if (context_id != 0) sample.add_sets(context_id);
  }
  read_operations(*recorder_, now, sample);
  read_link_faults(*recorder_, sample);
  if (std::ranges::count(processes, sample.pid()) > 0) {
    add_thread_state(sample.pid(), recorder_->thread, sample);
  }
  return sample;
}

// In a script that uses both, Horovod's phase and counts stand.
void WorkerSampler::add_python_state(pb::WorkerSample& sample) const {
  const bool uses_horovod = sample.phase() != pb::WorkerSample::BEFORE_INIT;
  const std::optional<PythonState> state = python_state();
  if (!state || !state->sample.has_torch()) {
    if (uses_horovod) return;
    for (const pid_t process : descendants_of(python_.subreaper)) {
      if (!sample.stopped() && !sample.uninterruptible())
        add_thread_state(process, process, sample);
    }
  } else if (uses_horovod) {
    *sample.mutable_torch() = state->sample.torch();
    sample.mutable_pending()->MergeFrom(state->sample.pending());
    sample.mutable_recent()->MergeFrom(state->sample.recent());
    std::stable_sort(sample.mutable_pending()->pointer_begin(),
                     sample.mutable_pending()->pointer_end(),
                     [](const auto* one, const auto* other) { return one->age() > other->age(); });
  } else {
    sample.MergeFrom(state->sample);
    sample.set_waited(sample.progress().blocked());
    sample.set_clock(seconds(flight_recorder::now()));
    add_thread_state(state->process, state->thread, sample);
  }
}

}  // namespace hvd
