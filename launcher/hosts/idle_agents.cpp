// The part of HostPool that keeps agents and their links up from one attempt to the next. An agent
// holds what makes a restart quick: its fork servers and its snapshots.
#include <algorithm>
#include <tuple>

#include "launcher/hosts/host_pool.h"
#include "launcher/hosts/sync/sender.h"

namespace hvd {

void HostPool::keep(int host) {
  const Entry& entry = hosts_[host];
  if (!connected(host)) return;
  // The answer to a probe could be taken for that to the next.
  if (idle_ == nullptr || entry.link->is_interrupted() || entry.on_probed) return hang_up(host);
  if (sync_ && sync_->is_active(host)) return hang_up(host);  // Its copy would never go on.
  // Entries are used again, because a job may have any number of attempts.
  if (idle_->connected_ == 0) {
    idle_->kept_.clear();
    idle_->next_slot_ = 0;
  }
  const int slot = idle_->next_slot_++;
  if (slot == idle_->size()) idle_->hosts_.emplace_back(loop_);
  idle_->kept_.emplace(address(host).name, slot);
  Entry& kept = idle_->hosts_[slot];
  kept.group = entry.group;
  kept.index = entry.index;
  kept.prepared = entry.prepared;
  kept.report = entry.report;
  kept.is_gone = false;
  kept.errors.clear();
  move_agent(host, *idle_, slot);
}

bool HostPool::take_idle_agent(int host) {
  if (idle_ == nullptr) return false;
  const Host& wanted = address(host);
  for (auto [each, end] = idle_->kept_.equal_range(wanted.name); each != end; ++each) {
    const int slot = each->second;
    const Host& kept = idle_->address(slot);
    if (!idle_->connected(slot) || std::tie(kept.user, kept.port, kept.node) !=
                                       std::tie(wanted.user, wanted.port, wanted.node)) {
      continue;
    }
    idle_->kept_.erase(each);
    const Entry& entry = idle_->hosts_[slot];
    const bool has_other_slots = type(host).reserves_slots && kept != wanted;
    if (has_other_slots || entry.link->is_interrupted() || &idle_->type(slot) != &type(host)) {
      idle_->hang_up(slot);
      return false;
    }
    // An attempt that could not begin may have asked already, and then the answer serves this one.
    const bool is_preparing = !entry.prepared;
    idle_->move_agent(slot, *this, host);
    is_preparing ? await_prepared(host) : send_prepare(host);
    return true;
  }
  return false;
}

std::optional<int> HostPool::former_ranks(const Host& host) const {
  if (idle_ == nullptr) return std::nullopt;
  const auto found = idle_->former_hosts_.find({host.name, host.port});
  return found == idle_->former_hosts_.end() ? std::nullopt : std::optional(found->second);
}

// A job that has run, and cannot go on without more slots, keeps those that it has. A job in the
// queue may be waiting for these, so the two would wait for each other if that one came first.
bool HostPool::has_precedence(const Group& group) const {
  if (!group.type.reserves_slots || idle_ == nullptr || idle_->former_hosts_.empty()) return false;
  if (!group.spec.elastic.wanted()) return true;
  int slots = 0;
  for (const HostPool* pool : std::initializer_list<const HostPool*>{this, idle_}) {
    for (int host = 0; host < pool->size(); ++host) {
      if (!pool->connected(host)) continue;
      slots += pool->address(host).slots.value_or(std::max(pool->report(host).gpus(), 1));
    }
  }
  return slots < group.spec.elastic.min_np;
}

// A connector for many hosts would start an agent on every host of its spec.
void HostPool::add_singly(const std::vector<int>& hosts, const Group& group) {
  JobSpec spec = group.spec;
  pb::Prepare extras = group.extras;
  extras.set_listen(true);
  const std::vector<Host> all = std::exchange(spec.hosts, {});
  const int first = group.first;
  // A standing agent would otherwise be asked for the slots of the whole job. A host gets the ranks
  // that it had, and new hosts get the rest.
  const bool divides_ranks = group.type.reserves_slots && spec.np;
  int rest = spec.np.value_or(0);
  for (const Host& host : all) rest = std::max(0, rest - former_ranks(host).value_or(0));
  for (const int host : hosts) {
    spec.hosts = {all[host - first]};
    if (divides_ranks) spec.np = former_ranks(spec.hosts[0]);
    if (divides_ranks && !spec.np) {
      spec.np = std::min(rest, spec.hosts[0].slots.value_or(rest));
      rest -= *spec.np;
    }
    add(host, spec, extras);
  }
}

void HostPool::move_agent(int host, HostPool& other, int other_host) {
  Entry& from = hosts_[host];
  Entry& to = other.hosts_[other_host];
  to.login = std::exchange(from.login, {});
  to.link = std::move(from.link);
  to.session = from.session;
  to.local = from.local;
  to.has_batch_log = from.has_batch_log;
  to.link->set_handlers(other.link_handlers(other_host));
  other.reconnector_.value().set_carrier(other_host, reconnector_.value().forget(host));
  --connected_;
  ++other.connected_;
  from.timer.cancel();
  set_pending(host, false);
  resumption_.value().on_agents_changed();
}

void HostPool::prepare_again(int host, const pb::Prepare& extras) {
  Entry& entry = hosts_[host];
  Group group = *entry.group;
  group.extras = extras;
  entry.group = std::make_shared<const Group>(std::move(group));
  entry.errors.clear();
  entry.prepared = false;
  set_pending(host, true);
  send_prepare(host);
}

}  // namespace hvd
