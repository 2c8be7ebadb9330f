// What the stand-in NCCL runs on a stream: real transfers and arithmetic between processes.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "tests/gpu/standins/driver.h"

namespace standin {

enum class Function : int { all_reduce, broadcast, reduce, all_gather, reduce_scatter, send, recv };

// One call, with the values of nccl.h.
struct Call {
  Function function = Function::all_reduce;
  const char* input = nullptr;
  char* output = nullptr;
  size_t count = 0;
  int type = 0;
  int reduction = 0;
  int peer = 0;  // Or the root.

  [[nodiscard]] bool point_to_point() const { return function >= Function::send; }
  [[nodiscard]] size_t element_bytes() const;
  [[nodiscard]] size_t bytes() const { return count * element_bytes(); }
};

// The shared memory of one communicator: a record for each rank, and a pipe for each ordered pair.
class SharedRegion {
 public:
  static constexpr int kMaxRanks = 8;

  struct Member {
    std::atomic<int> pid;  // Written last.
    int version;
    int size;
    size_t place;  // A hash of the host and the GPU.
    std::atomic<bool> closed;
  };

  explicit SharedRegion(const std::string& path);
  SharedRegion(const SharedRegion&) = delete;
  SharedRegion& operator=(const SharedRegion&) = delete;
  ~SharedRegion();

  [[nodiscard]] Member& member(int rank) const;
  // These move what they can without waiting, and shorten the span by that much.
  bool write(int from, int to, std::span<const char>& bytes) const;
  bool read(int from, int to, std::span<char>& bytes) const;

 private:
  struct Layout;
  Layout* shared_;
};

struct Aborted : std::exception {};
struct PeerClosed : std::exception {};

// Ranks made different calls. Real NCCL would hang or compute nonsense.
struct Disagreement : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Rank {
  const Context& context;
  const SharedRegion& region;
  int rank;
  int size;
  const std::atomic<bool>& aborted;
};

// Runs the calls of one group. As over sockets, it notices at once that a peer which it needs has
// closed or died.
void run_group(const Rank& self, const std::vector<Call>& calls);

}  // namespace standin
