// How a test starts its ranks, and what they have in common. The program that links the tests
// chooses between thread_ranks.cpp and process_ranks.cpp.
#pragma once

#include <semaphore.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <new>
#include <string>
#include <vector>

#include "common/error.h"

namespace hvd::testing {

inline constexpr std::chrono::seconds kTimeout{60};

extern const bool kRanksAreThreads;

// Catch2's assertions may be used only on the test's own thread, so ranks use this.
template <typename... Parts>
void expect(bool holds, const Parts&... what) {
  if (!holds) throw std::runtime_error(cat("expected ", what...));
}

// Waits for a condition, with a deadline.
void eventually(const std::function<bool()>& holds, const char* what);

// Values that all ranks see, if they are made before the ranks start. T must hold no pointer.
template <typename T>
class Shared {
 public:
  explicit Shared(size_t count = 1) : bytes_(count * sizeof(T)) {
    void* memory =
        ::mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) fail_errno("cannot map memory for the ranks");
    values_ = new (memory) T[count];
  }
  Shared(const Shared&) = delete;
  Shared& operator=(const Shared&) = delete;
  ~Shared() { ::munmap(values_, bytes_); }

  T& operator*() const { return *values_; }
  T& operator[](size_t index) const { return values_[index]; }

 private:
  size_t bytes_;
  T* values_;
};

// Text for a Shared.
struct Slip {
  void write(std::string_view text) { size = text.copy(bytes.data(), bytes.size()); }
  [[nodiscard]] std::string read() const { return {bytes.data(), size}; }

  size_t size = 0;
  std::array<char, 2040> bytes;
};

// Where ranks swap bytes before they have a runtime.
class Meeting {
 public:
  explicit Meeting(int size) : size_(size), rounds_(kMaxRounds), slips_(size * kMaxRounds) {}

  // Collective: everyone's bytes, by rank. Each rank counts its rounds from 0.
  [[nodiscard]] std::vector<std::string> exchange(int round, int rank, std::string_view mine) const;

 private:
  static constexpr int kMaxRounds = 8;

  struct Round {
    Round() { ::sem_init(&complete, 1, 0); }
    std::atomic<int> arrived;
    sem_t complete;
  };

  int size_;
  Shared<Round> rounds_;
  Shared<Slip> slips_;
};

// Runs `body` on each rank. Returns what the ranks threw or died of, a line each.
std::string run_ranks(int size, const std::function<void(int rank)>& body);

// The part of that which differs. Returns, by rank, how each ended if not by returning.
std::vector<std::string> start_and_await(int size, const std::function<void(int rank)>& body);

// Ranks that are threads get one address for each file that they share, because ThreadSanitizer
// knows memory only by its address. While one of these lives, each mapping has its own again.
struct SeparateMappings {
  SeparateMappings() { are_wanted = true; }
  ~SeparateMappings() { are_wanted = false; }

  static inline bool are_wanted = false;
};

}  // namespace hvd::testing
