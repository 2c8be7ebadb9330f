#include "launcher/policy/rendezvous.h"

#include "common/text.h"

namespace hvd {

RendezvousState::RendezvousState(const Placement& placement, Effects& effects)
    : placement_(placement), effects_(effects), ranks_(placement.size()) {}

void RendezvousState::joined(int rank, uint64_t connection) {
  withdrew(rank, ranks_[rank].connection);
  ranks_[rank].connection = connection;
  if (first_to_exit_) return refuse(rank, *first_to_exit_);
  set_stage(rank, Stage::joining);
  if (joining_ < placement_.size()) return;
  first_to_leave_.reset();
  for (int each = 0; each < placement_.size(); ++each) {
    set_stage(each, Stage::member);
    ranks_[each].blames.reset();
  }
  effects_.assign_all(++generation_);
}

void RendezvousState::contributed(int rank, uint64_t connection, std::string data) {
  if (connection != ranks_[rank].connection || ranks_[rank].stage != Stage::member) return;
  if (first_to_leave_) return refuse(rank, *first_to_leave_);
  ranks_[rank].data = std::move(data);
  set_stage(rank, Stage::contributed);
  if (contributed_ < placement_.size()) return;
  std::vector<std::string> by_rank;
  for (int each = 0; each < placement_.size(); ++each) {
    set_stage(each, Stage::member);
    by_rank.push_back(std::move(ranks_[each].data));
  }
  effects_.gather_all(std::move(by_rank));
}

void RendezvousState::lost_peer(int rank, uint64_t connection, int peer) {
  if (connection != ranks_[rank].connection || peer == rank || peer >= placement_.size()) return;
  if (!ranks_[rank].blames) ranks_[rank].blames = peer;
}

void RendezvousState::withdrew(int rank, uint64_t connection) {
  if (connection == ranks_[rank].connection) leave(rank, "left");
}

void RendezvousState::exited(int rank, const std::string& how) {
  leave(rank, how);
  if (first_to_exit_) return;
  first_to_exit_ = {rank, cat(placement_.describe(rank), ' ', how, ", so the job cannot form: ",
                              "every rank must call init(), and equally often")};
  refuse_all(Stage::joining, *first_to_exit_);
}

void RendezvousState::set_stage(int rank, Stage stage) {
  const auto count = [&](int step) {
    if (ranks_[rank].stage == Stage::joining) joining_ += step;
    if (ranks_[rank].stage == Stage::contributed) contributed_ += step;
  };
  count(-1);
  ranks_[rank].stage = stage;
  count(1);
}

// One that leaves while it is only joining may try again, so the others go on waiting for it.
void RendezvousState::leave(int rank, const std::string& how) {
  const Stage stage = ranks_[rank].stage;
  set_stage(rank, Stage::absent);
  if (stage == Stage::absent || stage == Stage::joining || first_to_leave_) return;
  first_to_leave_ = {rank, cat(placement_.describe(rank), ' ', how,
                               " while the other ranks still needed it to connect")};
  refuse_all(Stage::contributed, *first_to_leave_);
}

void RendezvousState::refuse(int rank, const Departure& cause) {
  set_stage(rank, Stage::absent);
  lost_peer(rank, ranks_[rank].connection, cause.rank);
  effects_.refuse(rank, cause.reason);
}

void RendezvousState::refuse_all(Stage stage, const Departure& cause) {
  for (int rank = 0; rank < placement_.size(); ++rank) {
    if (ranks_[rank].stage == stage) refuse(rank, cause);
  }
}

}  // namespace hvd
