#include "tests/gpu/standins/nccl_kernel.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "tests/gpu/standins/floats.h"

namespace standin {
namespace {

constexpr size_t kPipeBytes = size_t{1} << 20;
constexpr size_t kChunkBytes = size_t{4} << 20;

struct Pipe {
  std::atomic<size_t> written;
  std::atomic<size_t> consumed;
  char bytes[kPipeBytes];
};

template <typename T>
T combine(T a, T b, int reduction) {
  if constexpr (std::is_floating_point_v<T>) {
    const std::array<T, 4> results{a + b, a * b, std::fmax(a, b), std::fmin(a, b)};
    return results.at(reduction);
  } else {
    const auto x = static_cast<uint64_t>(+a);
    const auto y = static_cast<uint64_t>(+b);
    if (reduction < 2) return static_cast<T>(reduction == 0 ? x + y : x * y);
    return reduction == 2 ? std::max(a, b) : std::min(a, b);
  }
}

template <typename T, typename Codec = void>
void accumulate(char* total, const char* part, size_t bytes, int reduction) {
  auto* into = reinterpret_cast<T*>(total);
  const auto* from = reinterpret_cast<const T*>(part);
  for (size_t i = 0; i < bytes / sizeof(T); ++i) {
    if constexpr (std::is_void_v<Codec>) {
      into[i] = combine(into[i], from[i], reduction);
    } else {
      into[i] = Codec::encode(combine(Codec::decode(into[i]), Codec::decode(from[i]), reduction));
    }
  }
}

struct Type {
  size_t size;
  void (*accumulate)(char*, const char*, size_t, int);
};

// By ncclDataType_t.
constexpr std::array<Type, 10> kTypes{{{1, accumulate<int8_t>},
                                       {1, accumulate<uint8_t>},
                                       {4, accumulate<int32_t>},
                                       {4, accumulate<uint32_t>},
                                       {8, accumulate<int64_t>},
                                       {8, accumulate<uint64_t>},
                                       {2, accumulate<uint16_t, Half>},
                                       {4, accumulate<float>},
                                       {8, accumulate<double>},
                                       {2, accumulate<uint16_t, BFloat>}}};

// What goes to each rank and comes from it, all at the same time.
struct Transfer {
  std::array<std::span<const char>, SharedRegion::kMaxRanks> to;
  std::array<std::span<char>, SharedRegion::kMaxRanks> from;

  void run(const Rank& self) {
    for (int idle = 0;;) {
      bool moved = false;
      bool pending = false;
      for (int peer = 0; peer < self.size; ++peer) {
        const SharedRegion::Member& other = self.region.member(peer);
        const bool gone = idle > 0 && (other.closed || kill(other.pid, 0) != 0);
        const bool wrote = self.region.write(self.rank, peer, to[peer]);
        const bool read = self.region.read(peer, self.rank, from[peer]);
        const bool needed = !to[peer].empty() || !from[peer].empty();
        if (gone && needed && !wrote && !read) throw PeerClosed{};
        moved |= wrote || read;
        pending |= needed;
      }
      if (self.aborted) throw Aborted{};
      if (!pending) return;
      idle = moved ? 0 : idle + 1;
      if (idle > 0) usleep(std::min(idle * 20, 2000));
    }
  }
};

using Signature = std::array<size_t, 6>;

std::span<char> bytes_of(Signature& signature) {
  return {reinterpret_cast<char*>(signature.data()), sizeof signature};
}

// NCCL lays a group out over its channels as a whole, so the groups must be equal too.
void compare_calls(const Rank& self, const Call& call, size_t group_size) {
  Signature mine{static_cast<size_t>(call.function), call.count,
                 static_cast<size_t>(call.type),     static_cast<size_t>(call.reduction),
                 static_cast<size_t>(call.peer),     group_size};
  std::vector<Signature> theirs(self.size);
  Transfer transfer;
  for (int peer = 0; peer < self.size; ++peer) {
    transfer.to[peer] = bytes_of(mine);
    transfer.from[peer] = bytes_of(theirs[peer]);
  }
  transfer.run(self);
  if (std::count(theirs.begin(), theirs.end(), mine) != self.size) {
    throw Disagreement{"the ranks made different collective calls"};
  }
}

char* device_bytes(const Rank& self, const char* address, size_t size, const Call& call) {
  require(reinterpret_cast<uintptr_t>(address) % call.element_bytes() == 0, kMisalignedAddress);
  return resolve(self.context, address, size);
}

// Every collective is a choice of who sends, who receives, and whether they add or concatenate.
void run_chunk(const Rank& self, const Call& call, size_t begin, size_t size) {
  const auto sends = [&](int rank) {
    return call.function != Function::broadcast || rank == call.peer;
  };
  const auto receives = [&](int rank) {
    return call.function != Function::reduce || rank == call.peer;
  };
  std::vector<std::vector<char>> parts(self.size);
  Transfer transfer;
  for (int peer = 0; peer < self.size; ++peer) {
    const size_t slice = call.function == Function::reduce_scatter ? peer * call.bytes() : 0;
    if (sends(self.rank) && receives(peer)) {
      transfer.to[peer] = {device_bytes(self, call.input + slice + begin, size, call), size};
    }
    if (sends(peer) && receives(self.rank)) parts[peer].resize(size);
    transfer.from[peer] = parts[peer];
  }
  transfer.run(self);
  for (int peer = 0; peer < self.size; ++peer) {
    if (parts[peer].empty()) continue;
    const size_t slice = call.function == Function::all_gather ? peer * call.bytes() : 0;
    char* output = device_bytes(self, call.output + slice + begin, size, call);
    if (peer == 0 || call.function == Function::broadcast || slice != 0) {
      std::memcpy(output, parts[peer].data(), size);
    } else {
      kTypes.at(call.type).accumulate(output, parts[peer].data(), size, call.reduction);
    }
  }
}

void run_point_to_point(const Rank& self, const std::vector<Call>& calls) {
  std::vector<Signature> said(calls.size());
  std::vector<Signature> heard(calls.size());
  Transfer signatures;
  Transfer data;
  for (size_t i = 0; i < calls.size(); ++i) {
    const Call& call = calls[i];
    said[i] = heard[i] = {SIZE_MAX, call.count, static_cast<size_t>(call.type)};
    const size_t size = call.bytes();
    if (call.function == Function::send) {
      signatures.to[call.peer] = bytes_of(said[i]);
      if (size > 0) data.to[call.peer] = {device_bytes(self, call.input, size, call), size};
    } else {
      signatures.from[call.peer] = bytes_of(heard[i]);
      if (size > 0) data.from[call.peer] = {device_bytes(self, call.output, size, call), size};
    }
  }
  signatures.run(self);
  if (said != heard) throw Disagreement{"a receive does not match its send"};
  data.run(self);
}

}  // namespace

size_t Call::element_bytes() const {
  return kTypes.at(type).size;
}

struct SharedRegion::Layout {
  Member members[kMaxRanks];
  Pipe pipes[kMaxRanks][kMaxRanks];
};

SharedRegion::SharedRegion(const std::string& path) {
  const int fd = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  require(fd >= 0 && ftruncate(fd, sizeof(Layout)) == 0, kInvalidValue);
  void* pages = mmap(nullptr, sizeof(Layout), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  close(fd);
  require(pages != MAP_FAILED, kOutOfMemory);
  shared_ = static_cast<Layout*>(pages);
}

SharedRegion::~SharedRegion() {
  munmap(shared_, sizeof(Layout));
}

SharedRegion::Member& SharedRegion::member(int rank) const {
  return shared_->members[rank];
}

bool SharedRegion::write(int from, int to, std::span<const char>& bytes) const {
  if (bytes.empty()) return false;
  Pipe& pipe = shared_->pipes[from][to];
  const size_t at = pipe.written % kPipeBytes;
  const size_t room = kPipeBytes - (pipe.written - pipe.consumed);
  const size_t size = std::min({bytes.size(), room, kPipeBytes - at});
  std::memcpy(pipe.bytes + at, bytes.data(), size);
  pipe.written += size;
  bytes = bytes.subspan(size);
  return size > 0;
}

bool SharedRegion::read(int from, int to, std::span<char>& bytes) const {
  if (bytes.empty()) return false;
  Pipe& pipe = shared_->pipes[from][to];
  const size_t at = pipe.consumed % kPipeBytes;
  const size_t size = std::min({bytes.size(), pipe.written - pipe.consumed, kPipeBytes - at});
  std::memcpy(bytes.data(), pipe.bytes + at, size);
  pipe.consumed += size;
  bytes = bytes.subspan(size);
  return size > 0;
}

void run_group(const Rank& self, const std::vector<Call>& calls) {
  if (calls.front().point_to_point()) return run_point_to_point(self, calls);
  // The calls of a group may run in any order.
  for (auto call = calls.rbegin(); call != calls.rend(); ++call) {
    compare_calls(self, *call, calls.size());
    for (size_t begin = 0; begin < call->bytes(); begin += kChunkBytes) {
      run_chunk(self, *call, begin, std::min(kChunkBytes, call->bytes() - begin));
    }
  }
}

}  // namespace standin
