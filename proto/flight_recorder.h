// The shared memory in which a worker keeps its recent operations. Its agent makes it, and reads it
// without the worker's help, so it also speaks for a worker that is stopped or holds the GIL.
// frames::kVersion covers this layout.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <ctime>

namespace hvd::flight_recorder {

// The paths of this memory, and of the file to which Python appends a stack on kStackSignal.
inline constexpr const char* kBufferVariable = "HVDRUN_FLIGHT_RECORDER";
inline constexpr const char* kStackVariable = "HVDRUN_STACK";
// An offset from SIGRTMIN, which horovod/common/_stacks.py repeats.
inline constexpr int kStackSignal = 9;

// Nanoseconds on a clock that ticks every few milliseconds, and costs almost nothing to read. Many
// short intervals still add up to the right total, because a tick falls in each by its length.
inline int64_t now() {
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// What an operation in flight waits for.
enum class Wait : uint32_t {
  other_ranks,  // To submit it, or to move its data on the CPU.
  own_gpu,      // To finish the work that comes before it.
  nccl,
};

struct Entry {
  // Counts operations from 1, and is 0 while the rest is written. A reader that finds the same
  // number before and after its copy has a whole entry, given a release fence after the writer's 0
  // and an acquire fence before the reader's second look. A number is never used twice.
  std::atomic<uint64_t> number;
  uint64_t set;  // The process set's serial.
  int64_t submitted_at;
  std::atomic<int64_t> ended_at;  // 0 while in flight.
  std::atomic<Wait> waits_for;
  char name[96];  // Ends with a NUL.
};

enum class Phase : uint32_t { before_init, in_init, running, shut_down };

struct Buffer {
  std::atomic<Phase> phase;
  std::atomic<int64_t> phase_since;
  std::atomic<int32_t> process;
  std::atomic<int32_t> thread;  // The one that called init.
  std::atomic<uint64_t> ended;
  // The time with an operation in flight, other than on a GPU: in closed intervals, and since when
  // in an open one, or 0. An interval leaves the second before it is released into the first. So a
  // reader that takes them in this order may miss one, but never counts it twice.
  std::atomic<int64_t> waited;
  std::atomic<int64_t> waiting_since;
  // The serials of the process sets that the worker is in, besides the global one. 0 is unused.
  std::array<std::atomic<uint64_t>, 250> sets;
  alignas(64) std::array<Entry, 512> entries;
};

}  // namespace hvd::flight_recorder
