#include "tests/unit/runtime/ranks.h"

#include <thread>

namespace hvd::testing {

void eventually(const std::function<bool()>& holds, const char* what) {
  const auto deadline = std::chrono::steady_clock::now() + kTimeout;
  while (!holds()) {
    expect(std::chrono::steady_clock::now() < deadline, what);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

std::vector<std::string> Meeting::exchange(int round, int rank, std::string_view mine) const {
  expect(round < kMaxRounds && mine.size() <= sizeof(Slip::bytes), "room at the meeting");
  Slip* slips = &slips_[round * size_];
  slips[rank].write(mine);
  Round& now = rounds_[round];
  if (++now.arrived == size_) {
    for (int i = 0; i < size_; ++i) ::sem_post(&now.complete);
  }
  const timespec deadline{std::time(nullptr) + kTimeout.count(), 0};
  while (::sem_timedwait(&now.complete, &deadline) != 0) {
    expect(errno == EINTR, "all ranks at the meeting");
  }
  std::vector<std::string> all(size_);
  for (int i = 0; i < size_; ++i) all[i] = slips[i].read();
  return all;
}

std::string run_ranks(int size, const std::function<void(int rank)>& body) {
  const Shared<Slip> thrown(size);
  const std::vector<std::string> ends = start_and_await(size, [&](int rank) {
    try {
      body(rank);
    } catch (const std::exception& error) {
      thrown[rank].write(error.what());
    }
  });
  std::string lines;
  for (int rank = 0; rank < size; ++rank) {
    const std::string problem = thrown[rank].read() + ends[rank];
    if (!problem.empty()) lines += cat("rank ", rank, ": ", problem, '\n');
  }
  return lines;
}

}  // namespace hvd::testing
