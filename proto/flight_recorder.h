// The flight recorder: shared memory in which a worker keeps its recent operations. Its agent makes
// it and reads it without the worker's help, so it also shows a worker that is stopped or holds the
// GIL. frames::kVersion covers this layout and the variables' names.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <ctime>

namespace hvd::flight_recorder {

// This holds the path of the buffer.
inline constexpr const char* kBufferVariable = "HVDRUN_RING";

// Returns nanoseconds on a coarse clock, which costs almost nothing to read. Many short intervals
// still add up to the right total, because a tick falls in each in proportion to its length.
inline int64_t now() {
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// Returns the same clock at its full resolution.
inline int64_t precise_now() {
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// What an operation in flight waits for.
enum class Wait : uint32_t {
  other_ranks,  // They have to submit it, or to move its data on the CPU.
  own_gpu,      // The rank's GPU has to finish the work that comes before it.
  nccl,
};

struct Entry {
  // This seqlock counts operations from 1, never repeats, and is 0 while the rest is written. A
  // reader that finds the same number before and after its copy has a whole entry, given a release
  // fence after the writer's 0 and an acquire fence before the reader's second load.
  std::atomic<uint64_t> number;
  uint64_t set;  // The process set's context id.
  int64_t submitted_at;
  std::atomic<int64_t> ended_at;  // This is 0 while the operation is in flight.
  std::atomic<Wait> waits_for;
  char name[92];  // It ends with a NUL.
};
static_assert(sizeof(Entry) == 128, "an entry with a short name is written in one cache line");

// What the worker has repaired on its links to one other host, over all its generations. Each fault
// is counted by one of a link's two ends.
struct LinkFaults {
  char host[248];  // It ends with a NUL.
  std::atomic<uint32_t> reconnections;
  std::atomic<uint32_t> corrupt_records;
};

enum class Phase : uint32_t { before_init, in_init, running, shut_down };

// How far the training has come. Times are nanoseconds on the monotonic clock, and 0 is never.
// python/startup/_hvdrun/progress.py writes `saved_at`, and the rest too in a script that does not
// use Horovod.
struct Progress {
  std::atomic<int64_t> steps;
  std::atomic<int64_t> first_step_at;  // In this generation.
  std::atomic<int64_t> last_step_at;
  std::atomic<int64_t> saved_at;  // The end of the latest checkpoint or commit.
  std::atomic<int64_t> blocked;   // The time that the script has spent waiting for other ranks.
};

struct Buffer {
  Progress progress;
  std::atomic<Phase> phase;
  // The agent writes only this. While it is set, operations get the times of precise_now().
  std::atomic<bool> is_traced;
  std::atomic<int64_t> phase_since;
  std::atomic<int32_t> process;
  std::atomic<int32_t> thread;  // The thread that called init.
  std::atomic<uint64_t> ended;
  // The time with an operation in flight, other than on a GPU. `waited` sums the closed intervals,
  // and `waiting_since` is the start of the open one, or 0. The writer clears the second before it
  // releases the interval into the first, so a reader in this order never counts one twice, though
  // it may miss one.
  std::atomic<int64_t> waited;
  std::atomic<int64_t> waiting_since;
  // The context ids of the worker's process sets, besides the global one. 0 marks a free entry.
  std::array<std::atomic<uint64_t>, 250> sets;
  alignas(64) std::array<Entry, 512> entries;
  // The first `faulty_hosts` are in use. The writer releases that number after a new entry's name.
  std::atomic<uint32_t> faulty_hosts;
  std::array<LinkFaults, 128> link_faults;
};

}  // namespace hvd::flight_recorder
