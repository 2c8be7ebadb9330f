// The messages between a worker and its agent, on a Unix stream socket. Workers hold no Protobuf,
// so these have their own small encoding.
//
// One connection serves one hvd_init():
//
//   worker                 agent
//   Join            ->                   Waits until every rank of the job has joined.
//                   <-     Assignment    The launcher has issued the next generation.
//   Contribution    ->                   Any number of these exchanges, by all ranks in step.
//                   <-     Gathered
//   PeerLost        ->                   At any time after Assignment.
//   Stalled         ->                   Something has waited for the stall warning time.
//   Abort           ->                   The worker is stuck, and asks to be killed.
//                   <-     Abort         At any time, also instead of an awaited answer.
//
// In an elastic job, an Abort after Assignment ends only the generation, and there are also:
//
//                   <-     Dismissal     Instead of Assignment: the job goes on without the worker.
//                   <-     Notice        At any time after Assignment.
//   Returning       ->                   The program has seen the generation end, and will join.
//   Fatal           ->                   Another generation would fail in the same way.
//
// Closing the connection withdraws the worker from whatever it had joined.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace hvd::frames {

// Raise it with any change to these frames or to what ranks send each other.
inline constexpr int kVersion = 7;

// The agent's socket: a name in the abstract namespace, without the leading NUL.
inline constexpr const char* kAgentVariable = "HVDRUN_AGENT";
// An opaque token by which the agent knows the worker, for the worker's whole life.
inline constexpr const char* kWorkerVariable = "HVDRUN_WORKER";

inline constexpr size_t kSecretBytes = 16;
inline constexpr size_t kMaxFrameBytes = size_t{64} << 20;

// The state that a worker of an elastic job brings to the next generation.
struct CommitState {
  uint64_t commit = 0;  // Commits count up through the job. Zero means that it has no state yet.
  bool intact = false;  // It stopped in step with the others, and has not rolled back.
};

// Abort and the start of Join never change, so that any two versions can say that they differ.
struct Join {
  int version = kVersion;
  std::string worker;
  CommitState commit_state;
};

struct Abort {
  std::string reason;
};

struct Assignment {
  uint64_t generation = 0;
  std::string secret;  // It has kSecretBytes, and is the same for the whole job.
  int rank = 0;
  int local_rank = 0;
  int local_size = 1;
  int cross_rank = 0;
  int cross_size = 1;
  std::vector<std::string> host_names;  // The names are as the user spelled them.
  std::vector<int> host_of_rank;        // Indices into host_names; its length is the job's size.
  // Interface names or CIDRs that this host may use between hosts. Empty allows all.
  std::vector<std::string> interfaces;
  // The ports that a rank may listen on. Zeros leave the choice to the kernel.
  int first_port = 0;
  int last_port = 0;
  bool elastic = false;
  bool synchronise = true;  // Ranks' states may differ, and rank 0 has the newest commit.
  uint64_t commit = 0;      // The number of rank 0's commit.
};

struct Contribution {
  std::string data;
};

struct Gathered {
  std::vector<std::string> by_rank;
};

// The sender's operations fail because `rank` died or left. If the sender now exits with an error,
// that is a secondary failure and not the job's root cause.
struct PeerLost {
  int rank = 0;
  // If that rank is only out of reach, this says between which hosts the network has failed.
  std::string network_failure;
};

struct Stalled {
  bool fatal = false;  // The shutdown time has passed too, and the sender gives up.
};

struct Dismissal {
  std::string reason;
};

// The launcher wants a new generation as soon as the ranks can stop together.
struct Notice {
  static constexpr int kRemoved = 1;
  static constexpr int kAdded = 2;

  int changes = 0;
};

struct Returning {};

struct Fatal {
  std::string reason;
};

// The position in this list is the type's number on the wire: append only.
using Frame = std::variant<Join, Abort, Assignment, Contribution, Gathered, PeerLost, Stalled,
                           Dismissal, Notice, Returning, Fatal>;

// Returns a 32-bit length, the type and the fields.
std::string encode(const Frame& frame);

// Splits a byte stream into frames. Malformed input throws hvd::Error.
class Decoder {
 public:
  void feed(std::string_view bytes) { buffer_ += bytes; }
  std::optional<Frame> next();

 private:
  std::string buffer_;
};

}  // namespace hvd::frames
