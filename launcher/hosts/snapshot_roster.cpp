#include "launcher/hosts/snapshot_roster.h"

#include <utility>

namespace hvd {
namespace {

// Each batch of changes goes to every agent, so a large job collects them for longer.
constexpr std::chrono::microseconds kPausePerAgent{100};
// After a takeover, an agent that has not spoken for this long after the others counts as lost.
constexpr std::chrono::seconds kTakeoverPause{5};

SharedCommand shared(pb::SnapshotCommand snapshots) {
  pb::Command command;
  *command.mutable_snapshots() = std::move(snapshots);
  return share_command(command);
}

}  // namespace

SnapshotRoster::SnapshotRoster(EventLoop& loop, std::function<void(const std::string&)> warn)
    : warn_(std::move(warn)), batch_timer_(loop), takeover_timer_(loop) {}

void SnapshotRoster::on_event(AgentLink& link, const std::string& host,
                              const pb::SnapshotEvent& event) {
  if (event.has_opened()) add(link, host, event);
  // All agents hear of the same failure to write.
  if (event.has_warning() && std::exchange(last_warning_, event.warning()) != event.warning()) {
    warn_(event.warning());
  }
  if (event.has_flushed() && is_flushing(link)) {
    --members_.at(&link).flushes;
    --flushes_;
    has_failed_to_flush_ = has_failed_to_flush_ || !event.flushed().empty();
  }
}

void SnapshotRoster::add(AgentLink& link, const std::string& host, const pb::SnapshotEvent& event) {
  Member& member = members_[&link];
  member.peer = event.opened();
  member.peer.set_host(host);
  member.is_introduced = false;
  if (member.peer.ticket().empty()) return;
  *changes_.add_arrived() = member.peer;
  tell_soon();
  // No launcher has told the agents of the hosts that were lost while they had none.
  if (event.after_takeover()) takeover_timer_.start(kTakeoverPause, [this] { tell(true); });
}

void SnapshotRoster::remove(AgentLink& link) {
  const auto member = members_.extract(&link);
  if (!member) return;
  flushes_ -= member.mapped().flushes;
  changes_.add_departed(member.mapped().peer.agent());
  tell_soon();
}

bool SnapshotRoster::flush(AgentLink& link) {
  const auto member = members_.find(&link);
  if (member == members_.end()) return false;
  // The agent must not wait for a host that is known to be lost.
  if (is_telling_soon_) tell(false);
  ++member->second.flushes;
  ++flushes_;
  pb::Command command;
  command.mutable_snapshots()->set_flush(true);
  link.send(command);
  return true;
}

void SnapshotRoster::flush_all() {
  if (!empty()) has_failed_to_flush_ = false;
  for (const auto& [link, member] : members_) flush(*link);
}

bool SnapshotRoster::is_flushing(AgentLink& link) const {
  const auto member = members_.find(&link);
  return member != members_.end() && member->second.flushes > 0;
}

void SnapshotRoster::tell_soon() {
  if (std::exchange(is_telling_soon_, true)) return;
  batch_timer_.start(kPausePerAgent * members_.size(), [this] { tell(false); });
}

void SnapshotRoster::tell(bool is_complete) {
  is_telling_soon_ = false;
  batch_timer_.cancel();
  pb::SnapshotCommand all;
  all.set_is_complete(is_complete);
  *all.mutable_departed() = changes_.departed();
  for (const auto& [link, member] : members_) {
    if (!member.peer.ticket().empty()) *all.add_arrived() = member.peer;
  }
  const SharedCommand to_newcomers = shared(std::move(all));
  const SharedCommand to_others = shared(std::exchange(changes_, {}));
  for (auto& [link, member] : members_) {
    if (member.peer.ticket().empty()) continue;
    const bool is_new = !std::exchange(member.is_introduced, true);
    link->send({}, is_new || is_complete ? to_newcomers : to_others);
  }
}

}  // namespace hvd
