#include "launcher/job/frame_sender.h"

#include <algorithm>

#include "common/text.h"
#include "launcher/hosts/recipient.h"
#include "launcher/output/log.h"
#include "proto/packing.h"

namespace hvd {
namespace {

// This many hosts fetch from each relay. Two hops then reach 4,672 hosts, and three 37,440.
constexpr int kBranches = 8;

pb::Command addressed_to(int host, const Placement& placement,
                         const std::vector<uint64_t>& connections) {
  pb::Command command;
  for (const int rank : placement.ranks_on[host]) {
    *command.mutable_deliver()->add_recipients() = recipient_of(placement, rank, connections[rank]);
  }
  return command;
}

}  // namespace

void FrameSender::to_one(int host, uint64_t connection, const frames::Frame& frame) {
  pb::Command command;
  command.mutable_deliver()->set_frame(pack_frame(frames::encode(frame)));
  command.mutable_deliver()->add_recipients()->set_connection(connection);
  pool_.send(host, command);
}

void FrameSender::to_all(const Placement& placement, const std::vector<uint64_t>& connections,
                         const frames::Frame& frame) {
  const uint64_t table = ++tables_;
  pb::Command common;
  common.mutable_deliver()->set_table(table);
  common.mutable_deliver()->set_frame(pack_frame(frames::encode(frame)));
  const auto shared = share_command(common);

  // `hosts` lists the tree level by level, with the hosts that relay nearest to its roots.
  std::vector<int> hosts;
  for (int host = 0; host < std::ssize(placement.ranks_on); ++host) {
    if (!placement.ranks_on[host].empty() && pool_.connected(host)) hosts.push_back(host);
  }
  std::ranges::stable_partition(hosts, [this](int host) { return relay_tickets_.contains(host); });
  int relayed = 0;
  for (int position = 0; position < std::ssize(hosts); ++position) {
    const int host = hosts[position];
    pb::Command command = addressed_to(host, placement, connections);
    const auto source = position < kDirectHosts
                            ? relay_tickets_.end()
                            : relay_tickets_.find(hosts[(position - kDirectHosts) / kBranches]);
    if (source == relay_tickets_.end()) {
      pool_.send(host, command, shared);
      continue;
    }
    command.mutable_deliver()->set_table(table);
    command.mutable_deliver()->set_source(source->second);
    fetches_[host][table] = {.source = source->first, .table = shared};
    pool_.send(host, command);
    ++relayed;
  }
  if (relayed == 0) return;
  log_progress(cat(relayed, " of ", hosts.size(), " hosts fetch table ", table, " from others"));
}

void FrameSender::on_event(int host, const pb::Event& event) {
  if (event.has_relay_ticket()) relay_tickets_[host] = event.relay_ticket();
  if (!event.has_fetched()) return;
  const auto fetch = fetches_[host].extract(event.fetched().table());
  if (!fetch || event.fetched().failure().empty()) return;
  const auto& [source, table] = fetch.mapped();
  log_progress(cat(pool_.address(host).name, " could not fetch table ", fetch.key(),
                   ", so the launcher sends it: ", event.fetched().failure()));
  relay_tickets_.erase(source);
  pool_.send(host, {}, table);
}

void FrameSender::forget(int host) {
  relay_tickets_.erase(host);
  fetches_.erase(host);
}

}  // namespace hvd
