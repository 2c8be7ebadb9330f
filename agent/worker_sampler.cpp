#include "agent/worker_sampler.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <csignal>
#include <cstring>
#include <map>

#include "common/error.h"
#include "common/io.h"
#include "common/random.h"
#include "common/resource_limits.h"
#include "common/strings.h"

namespace hvd {
namespace {

using flight_recorder::Buffer;
using flight_recorder::Phase;

constexpr int kRecentOperations = 4;
constexpr size_t kMaxStackBytes = size_t{32} << 10;

double seconds(int64_t nanoseconds) {
  return static_cast<double>(nanoseconds) / 1e9;
}

// Subtracts in floating point, because a worker's stray write can put any number in the buffer.
double age(int64_t now, int64_t then) {
  return seconds(now) - seconds(then);
}

// Returns the rest of the line that starts with `key` in a status file of /proc.
std::string field(const std::string& status, std::string_view key) {
  const size_t line = status.find(cat('\n', key, ':'));
  if (line == std::string::npos) return {};
  const size_t begin = line + key.size() + 2;
  return std::string(trim(status.substr(begin, status.find('\n', begin) - begin)));
}

bool is_stopped(const std::string& status) {
  return lower_case(field(status, "State")).starts_with('t');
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

}  // namespace

WorkerSampler::WorkerSampler()
    : label_("hvdrun-flight-recorder-" + random_hex(8)),
      recorder_file_(private_memory_file(label_.c_str())),
      stack_file_(private_memory_file("hvdrun-stack")),
      stack_path_(path_for_others(stack_file_.get())) {
  void* memory = MAP_FAILED;
  if (::ftruncate(recorder_file_.get(), sizeof(Buffer)) == 0) {
    memory = ::mmap(nullptr, sizeof(Buffer), PROT_READ, MAP_SHARED, recorder_file_.get(), 0);
  }
  if (memory == MAP_FAILED) {
    fail(ErrorKind::system, "cannot make a worker's flight recorder: ",
         errno == ENOMEM ? memory_limit_text() : write_error_text(errno));
  }
  recorder_ = static_cast<const Buffer*>(memory);
}

WorkerSampler::~WorkerSampler() {
  ::munmap(const_cast<Buffer*>(recorder_), sizeof(Buffer));
}

std::map<std::string, int> WorkerSampler::files() const {
  return {{flight_recorder::kBufferVariable, recorder_file_.get()},
          {flight_recorder::kStackVariable, stack_file_.get()}};
}

void WorkerSampler::transfer_files(pid_t holder) {
  stack_path_ = cat("/proc/", holder, "/fd/", stack_file_.get());
  recorder_file_.reset();
  stack_file_.reset();
}

std::string WorkerSampler::thread_directory() const {
  // The pid may have been reused, or belong to another namespace. Only the worker maps this buffer.
  const std::string process = cat("/proc/", recorder_->process.load());
  if (!contains(text_if_readable(process + "/maps"), label_)) return {};
  const std::string thread = cat(process, "/task/", recorder_->thread.load());
  return ::access(thread.c_str(), F_OK) == 0 ? thread
                                             : cat(process, "/task/", recorder_->process.load());
}

pb::WorkerSample WorkerSampler::take_sample() const {
  pb::WorkerSample sample;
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

  if (const std::string thread = thread_directory(); !thread.empty()) {
    const std::string status = text_if_readable(thread + "/status");
    sample.set_stopped(is_stopped(status));
    sample.set_uninterruptible(field(status, "State").starts_with('D'));
  }
  const Fd stack(::open(stack_path_.c_str(), O_RDONLY | O_CLOEXEC));
  for (const std::string& line : split(read_up_to(stack.get(), kMaxStackBytes), '\n')) {
    if (trim(line).starts_with("File ")) *sample.mutable_stack() += cat(trim(line), '\n');
  }
  return sample;
}

bool WorkerSampler::request_stack() {
  // Python writes one byte once it handles the signal, which would otherwise end the process.
  const Fd stack(::open(stack_path_.c_str(), O_WRONLY | O_CLOEXEC));
  if (::lseek(stack.get(), 0, SEEK_END) < 1 || ::ftruncate(stack.get(), 1) != 0) return false;
  const std::string thread = thread_directory();
  if (thread.empty()) return false;
  const std::string status = text_if_readable(thread + "/status");
  const int signal = SIGRTMIN + flight_recorder::kStackSignal;
  const uint64_t caught = std::strtoull(field(status, "SigCgt").c_str(), nullptr, 16);
  if (is_stopped(status) || (caught >> (signal - 1) & 1) == 0) return false;
  const long id = parse_integer(field(status, "Pid")).value_or(-1);
  return ::syscall(SYS_tgkill, recorder_->process.load(), id, signal) == 0;
}

}  // namespace hvd
