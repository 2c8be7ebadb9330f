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

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr uint64_t kNotInRing = UINT64_MAX;

// There is one writer at a time, so this needs no locked instruction.
template <typename T>
void add(std::atomic<T>& counter, T amount) {
  counter.store(counter.load(kRelaxed) + amount, std::memory_order_release);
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

flight_recorder::Buffer* map_ring(const std::string& path) {
  const Fd file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0 ||
      status.st_size != sizeof(flight_recorder::Buffer)) {
    return nullptr;
  }
  void* memory = ::mmap(nullptr, sizeof(flight_recorder::Buffer), PROT_READ | PROT_WRITE,
                        MAP_SHARED, file.get(), 0);
  return memory == MAP_FAILED ? nullptr : static_cast<flight_recorder::Buffer*>(memory);
}

}  // namespace

flight_recorder::Buffer* Recorder::process_ring() {
  // A process can outlive its launcher, as a Ray actor does, and join another's job.
  static std::mutex mutex;
  static auto& rings = *new std::map<std::string, flight_recorder::Buffer*>;
  const std::string path = environment_text(flight_recorder::kBufferVariable);
  const std::lock_guard lock(mutex);
  flight_recorder::Buffer*& mapped = rings[path];
  if (mapped == nullptr) mapped = map_ring(path);
  return mapped;
}

Recorder::Recorder(flight_recorder::Buffer* ring) : ring_(ring) {
  if (ring_ == nullptr) return;
  ring_->process = ::getpid();
  ring_->thread = static_cast<int32_t>(::syscall(SYS_gettid));
  ring_->waiting_since = 0;
  for (auto& set : ring_->sets) set.store(0, kRelaxed);
  // Numbers go on from an earlier generation's, and nothing of that one is in flight any more.
  for (flight_recorder::Entry& entry : ring_->entries) {
    last_number_ = std::max(last_number_, entry.number.load(kRelaxed));
    if (entry.ended_at.load(kRelaxed) == 0) entry.number.store(0, kRelaxed);
  }
  enter(flight_recorder::Phase::in_init);
}

void Recorder::enter(flight_recorder::Phase phase) {
  if (ring_ == nullptr) return;
  ring_->phase_since = flight_recorder::now();
  ring_->phase = phase;
}

void Recorder::set_membership(uint64_t serial, bool is_member) {
  if (ring_ == nullptr) return;
  for (auto& slot : ring_->sets) {
    uint64_t expected = is_member ? 0 : serial;
    if (slot.compare_exchange_strong(expected, is_member ? serial : 0)) return;
  }
}

uint64_t Recorder::begin(uint64_t set, std::string_view name) {
  if (ring_ == nullptr) return kNotInRing;
  const int64_t now = flight_recorder::now();
  const std::lock_guard lock(mutex_);
  ++in_flight_;
  if (waiting_++ == 0) ring_->waiting_since.store(now, kRelaxed);
  // An operation in flight keeps its entry however many follow it: it is the one to report.
  for (size_t tries = 0; tries < ring_->entries.size() && in_flight_ <= ring_->entries.size();
       ++tries) {
    flight_recorder::Entry& entry = ring_->entries[++last_number_ % ring_->entries.size()];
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
  return kNotInRing;
}

void Recorder::end(uint64_t ticket) {
  if (ring_ == nullptr) return;
  const int64_t now = flight_recorder::now();
  const std::lock_guard lock(mutex_);
  close_entry(ticket, now);
  close_wait(now);
}

void Recorder::stop_waiting() {
  if (ring_ == nullptr) return;
  const std::lock_guard lock(mutex_);
  close_wait(flight_recorder::now());
}

void Recorder::end_on_device(uint64_t ticket) {
  if (ring_ == nullptr) return;
  const std::lock_guard lock(mutex_);
  close_entry(ticket, flight_recorder::now());
}

void Recorder::set_wait(uint64_t ticket, flight_recorder::Wait wait) {
  if (ticket == kNotInRing) return;
  ring_->entries[ticket % ring_->entries.size()].waits_for.store(wait, kRelaxed);
}

void Recorder::close_entry(uint64_t ticket, int64_t now) {
  if (ticket != kNotInRing) {
    ring_->entries[ticket % ring_->entries.size()].ended_at.store(now, kRelaxed);
  }
  add<uint64_t>(ring_->ended, 1);
  --in_flight_;
}

void Recorder::close_wait(int64_t now) {
  if (--waiting_ > 0) return;
  const int64_t since = ring_->waiting_since.load(kRelaxed);
  ring_->waiting_since.store(0, kRelaxed);
  add(ring_->waited, now - since);
}

}  // namespace hvd
