#include "runtime/engine/tracing/flight_recorder.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <map>

#include "common/fd.h"
#include "common/text.h"
#include "runtime/base/settings.h"

namespace hvd {
namespace {

using RecorderBuffer = flight_recorder::Buffer;

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr uint64_t kNotRecorded = UINT64_MAX;

std::atomic<flight_recorder::Progress*> process_progress;

// There is one writer at a time, so this needs no locked instruction.
template <typename T>
void add(std::atomic<T>& counter, T amount) {
  counter.store(counter.load(kRelaxed) + amount, std::memory_order_release);
}

int64_t now_for(const RecorderBuffer& buffer) {
  return buffer.is_traced.load(kRelaxed) ? flight_recorder::precise_now() : flight_recorder::now();
}

void write_name(flight_recorder::Entry& entry, std::string_view name) {
  constexpr size_t kRoom = sizeof entry.name - 1;
  if (name.size() <= kRoom) {
    entry.name[name.copy(entry.name, kRoom)] = '\0';
    return;
  }
  // Long names must stay distinct, or the diagnosis would take them for one operation.
  const std::string tail = cat("...#", std::hash<std::string_view>()(name) % 1'000'000);
  write_name(entry, cat(name.substr(0, kRoom - tail.size()), tail));
}

RecorderBuffer* map_buffer(const std::string& path) {
  const Fd file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0 || status.st_size != sizeof(RecorderBuffer)) {
    return nullptr;
  }
  void* memory =
      ::mmap(nullptr, sizeof(RecorderBuffer), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  return memory == MAP_FAILED ? nullptr : static_cast<RecorderBuffer*>(memory);
}

}  // namespace

RecorderBuffer* FlightRecorder::process_buffer() {
  // A process can outlive its launcher, as a Ray actor does, and join another's job.
  static std::mutex mutex;
  static auto& buffers = *new std::map<std::string, RecorderBuffer*>;
  const std::string path = environment_text(flight_recorder::kBufferVariable);
  const std::lock_guard lock(mutex);
  RecorderBuffer*& mapped = buffers[path];
  if (mapped == nullptr) mapped = map_buffer(path);
  process_progress = mapped != nullptr ? &mapped->progress : nullptr;
  return mapped;
}

FlightRecorder::Blocked::Blocked()
    : progress_(process_progress.load(std::memory_order_acquire)),
      since_(progress_ != nullptr ? flight_recorder::now() : 0) {}

FlightRecorder::Blocked::~Blocked() {
  if (progress_ != nullptr) add(progress_->blocked, flight_recorder::now() - since_);
}

FlightRecorder::FlightRecorder(RecorderBuffer* buffer) : buffer_(buffer) {
  if (buffer_ == nullptr) return;
  buffer_->process = ::getpid();
  buffer_->thread = static_cast<int32_t>(::syscall(SYS_gettid));
  buffer_->waiting_since = 0;
  buffer_->progress.first_step_at = 0;
  for (auto& set : buffer_->sets) set.store(0, kRelaxed);
  // Numbers go on from an earlier generation's, and nothing of that one is in flight any more.
  for (flight_recorder::Entry& entry : buffer_->entries) {
    last_number_ = std::max(last_number_, entry.number.load(kRelaxed));
    if (entry.ended_at.load(kRelaxed) == 0) entry.number.store(0, kRelaxed);
  }
  enter(flight_recorder::Phase::in_init);
}

void FlightRecorder::enter(flight_recorder::Phase phase) {
  if (buffer_ == nullptr) return;
  buffer_->phase_since = flight_recorder::now();
  buffer_->phase = phase;
}

void FlightRecorder::count_fault(std::string_view host, FaultCounter counter) {
  if (buffer_ == nullptr) return;
  const std::lock_guard lock(mutex_);
  host = host.substr(0, sizeof flight_recorder::LinkFaults::host - 1);
  const uint32_t used = buffer_->faulty_hosts.load(kRelaxed);
  for (uint32_t i = 0; i < buffer_->link_faults.size(); ++i) {
    flight_recorder::LinkFaults& faults = buffer_->link_faults[i];
    if (i == used) {
      faults.host[host.copy(faults.host, host.size())] = '\0';
      add(buffer_->faulty_hosts, 1U);
    }
    if (faults.host == host) return add(faults.*counter, 1U);
  }
}

void FlightRecorder::set_membership(uint64_t context_id, bool is_member) {
  if (buffer_ == nullptr) return;
  for (auto& slot : buffer_->sets) {
    uint64_t expected = is_member ? 0 : context_id;
    if (slot.compare_exchange_strong(expected, is_member ? context_id : 0)) return;
  }
}

uint64_t FlightRecorder::begin(uint64_t set, std::string_view name) {
  if (buffer_ == nullptr) return kNotRecorded;
  const int64_t now = now_for(*buffer_);
  const std::lock_guard lock(mutex_);
  if (waiting_++ == 0) buffer_->waiting_since.store(now, kRelaxed);
  return open_entry(set, name, now);
}

void FlightRecorder::add_ended(uint64_t set, std::string_view name) {
  if (buffer_ == nullptr) return;
  const int64_t now = now_for(*buffer_);
  const std::lock_guard lock(mutex_);
  close_entry(open_entry(set, name, now), now);
}

uint64_t FlightRecorder::open_entry(uint64_t set, std::string_view name, int64_t now) {
  ++in_flight_;
  // Broadcasts and gathers also recur while a job starts or recovers.
  constexpr std::string_view kGrouped = "grouped_";
  const std::string_view kind = name.substr(name.starts_with(kGrouped) ? kGrouped.size() : 0);
  if (kind.starts_with("allreduce.") || kind.starts_with("reducescatter.")) {
    if (steps_.begins_step(name, now)) count_step(now);
  }
  // An operation in flight keeps its entry however many follow it: it is the one to report.
  for (size_t tries = 0; tries < buffer_->entries.size() && in_flight_ <= buffer_->entries.size();
       ++tries) {
    flight_recorder::Entry& entry = buffer_->entries[++last_number_ % buffer_->entries.size()];
    if (entry.number.load(kRelaxed) != 0 && entry.ended_at.load(kRelaxed) == 0) continue;
    entry.number.store(0, kRelaxed);
    std::atomic_thread_fence(std::memory_order_release);
    entry.set = set;
    entry.submitted_at = now;
    entry.ended_at.store(0, kRelaxed);
    entry.waits_for.store(flight_recorder::Wait::other_ranks, kRelaxed);
    write_name(entry, name);
    entry.number.store(last_number_, std::memory_order_release);
    return last_number_;
  }
  return kNotRecorded;
}

void FlightRecorder::count_step(int64_t now) {
  flight_recorder::Progress& progress = buffer_->progress;
  if (progress.first_step_at.load(kRelaxed) == 0) progress.first_step_at = steps_.marked_at();
  progress.last_step_at.store(now, kRelaxed);
  add<int64_t>(progress.steps, 1);
}

void FlightRecorder::end(uint64_t record_id) {
  if (buffer_ == nullptr) return;
  const int64_t now = now_for(*buffer_);
  const std::lock_guard lock(mutex_);
  close_entry(record_id, now);
  close_wait(now);
}

void FlightRecorder::stop_waiting() {
  if (buffer_ == nullptr) return;
  const std::lock_guard lock(mutex_);
  close_wait(now_for(*buffer_));
}

void FlightRecorder::end_on_device(uint64_t record_id) {
  if (buffer_ == nullptr) return;
  const std::lock_guard lock(mutex_);
  close_entry(record_id, now_for(*buffer_));
}

void FlightRecorder::set_wait(uint64_t record_id, flight_recorder::Wait wait) {
  if (record_id == kNotRecorded) return;
  buffer_->entries[record_id % buffer_->entries.size()].waits_for.store(wait, kRelaxed);
}

void FlightRecorder::close_entry(uint64_t record_id, int64_t now) {
  if (record_id != kNotRecorded) {
    buffer_->entries[record_id % buffer_->entries.size()].ended_at.store(now, kRelaxed);
  }
  add<uint64_t>(buffer_->ended, 1);
  --in_flight_;
}

void FlightRecorder::close_wait(int64_t now) {
  if (--waiting_ > 0) return;
  const int64_t since = buffer_->waiting_since.load(kRelaxed);
  buffer_->waiting_since.store(0, kRelaxed);
  // The clock may have become the coarse one meanwhile, which lags.
  add(buffer_->waited, std::max<int64_t>(now - since, 0));
}

}  // namespace hvd
