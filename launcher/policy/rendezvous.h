// Forming generations of ranks, and their exchanges of a few bytes: the launcher's half of
// proto/frames.h, as a pure state machine. No rank is left waiting for one that cannot come.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "launcher/policy/placement.h"

namespace hvd {

class RendezvousState {
 public:
  // The answers, each for the connection() of the ranks concerned.
  struct Effects {
    virtual ~Effects() = default;
    virtual void assign_all(uint64_t generation) = 0;
    virtual void gather_all(std::vector<std::string> by_rank) = 0;
    virtual void refuse(int rank, const std::string& reason) = 0;
  };

  RendezvousState(const Placement& placement, Effects& effects);

  // Events on a connection other than the rank's latest are stale, and do nothing.
  void joined(int rank, uint64_t connection);
  void contributed(int rank, uint64_t connection, std::string data);
  void lost_peer(int rank, uint64_t connection, int peer);
  void withdrew(int rank, uint64_t connection);
  // `how` completes "rank 1 on host1 ...".
  void exited(int rank, const std::string& how);

  [[nodiscard]] uint64_t connection(int rank) const { return ranks_[rank].connection; }
  // The rank whose loss has made this one's operations fail, in its latest generation.
  [[nodiscard]] std::optional<int> blamed_by(int rank) const { return ranks_[rank].blames; }

 private:
  enum class Stage { absent, joining, member, contributed };
  struct Rank {
    Stage stage = Stage::absent;
    uint64_t connection = 0;
    std::string data;
    std::optional<int> blames;
  };
  struct Departure {
    int rank;
    std::string reason;
  };

  void set_stage(int rank, Stage stage);
  void leave(int rank, const std::string& how);
  void refuse(int rank, const Departure& cause);
  void refuse_all(Stage stage, const Departure& cause);

  const Placement& placement_;
  Effects& effects_;
  std::vector<Rank> ranks_;
  int joining_ = 0;
  int contributed_ = 0;
  uint64_t generation_ = 0;
  std::optional<Departure> first_to_leave_;  // This generation can exchange no more.
  std::optional<Departure> first_to_exit_;   // No generation can form any more.
};

}  // namespace hvd
