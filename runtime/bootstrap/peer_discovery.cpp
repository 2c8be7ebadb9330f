#include "runtime/bootstrap/peer_discovery.h"

#include <sys/resource.h>

#include <algorithm>
#include <map>

#include "common/local_socket.h"
#include "common/tcp.h"
#include "common/wire.h"
#include "runtime/base/machine.h"
#include "runtime/transport/tcp/siphash.h"

namespace hvd {
namespace {

std::vector<std::string> offered_addresses(const frames::Assignment& assignment,
                                           const std::string& host) {
  const std::vector<std::string>& patterns = assignment.interfaces;
  std::vector<std::string> offered;
  std::vector<std::string> all;
  for (const InterfaceAddress& own : interface_addresses()) {
    if (own.address.is_loopback()) continue;
    all.push_back(cat(own.interface, " ", own.address.text()));
    if (is_allowed(patterns, own)) offered.push_back(own.address.text());
  }
  if (all.empty()) fail(ErrorKind::system, host, " has no network address besides loopback");
  if (offered.empty()) {
    fail(ErrorKind::invalid_argument, "no interface of ", host, " matches --network-interfaces ",
         join(patterns, ","), "; it has ", join(all));
  }
  return offered;
}

std::vector<std::string> exchange_all(Bootstrap& bootstrap, const std::string& mine, size_t size,
                                      const CancelCheck& check_cancel) {
  std::vector<std::string> all = bootstrap.exchange(mine, check_cancel);
  if (all.size() != size) {
    fail(ErrorKind::system, "the rendezvous reached ", all.size(), " ranks instead of ", size);
  }
  return all;
}

void write_autotune(WireWriter& out, const Autotune& autotune) {
  out.number(autotune.enabled ? 1 : 0).number(autotune.warmup_samples);
  out.number(autotune.steps_per_sample).number(autotune.max_samples);
}

Autotune read_autotune(WireReader& in) {
  return {in.number() != 0, in.number(), in.number(), in.number()};
}

// Nobody outside the job can guess it, and so take it first. Random names would do too, but would
// be most of what is left of an exchange once it is compressed.
std::string unix_name_of(const PeerTable& peer_table, size_t rank) {
  std::string message(1, 'S');  // A handshake's proofs begin with other letters.
  WireWriter(message).number(peer_table.generation).number(rank);
  return "hvdrun-rank-" + to_hex(siphash128(peer_table.secret, message));
}

// The other half is left to the program, and to other process sets.
size_t half_of_open_files_limit() {
  rlimit files{};
  if (::getrlimit(RLIMIT_NOFILE, &files) != 0) fail_errno("cannot read the limit on open files");
  return files.rlim_cur / 2;
}

// The first exchange: who shares what with whom.
void exchange_placement(PeerTable& peer_table, const frames::Assignment& assignment,
                        Bootstrap& bootstrap, Acceptor& acceptor, const CancelCheck& check_cancel) {
  const size_t size = assignment.host_of_rank.size();
  const std::string kernel = kernel_id();
  const std::string stack = network_stack_id();
  if (size > 1) acceptor.listen(listen_locally(unix_name_of(peer_table, peer_table.rank)), true);
  std::string mine;
  WireWriter(mine).bytes(kernel).bytes(stack);
  write_autotune(WireWriter(mine).number(peer_table.fusion_threshold), peer_table.autotune);
  WireWriter(mine).number(peer_table.max_links).bytes(usable_cpus());

  std::map<std::tuple<int, std::string_view, std::string_view>, int> nodes;
  std::vector<std::string_view> neighbours_cpus;
  const std::vector<std::string> all = exchange_all(bootstrap, mine, size, check_cancel);
  for (size_t rank = 0; rank < size; ++rank) {
    WireReader in(all[rank]);
    const int host = assignment.host_of_rank[rank];
    const std::string_view their_kernel = in.bytes();
    const std::string_view their_stack = in.bytes();
    PeerAddress& peer = peer_table.by_rank.emplace_back();
    peer.node =
        nodes.emplace(std::tuple(host, their_kernel, their_stack), nodes.size()).first->second;
    peer.host = assignment.host_names.at(host);
    peer_table.fusion_threshold = std::min<size_t>(peer_table.fusion_threshold, in.number());
    if (const Autotune theirs = read_autotune(in); rank == 0) peer_table.autotune = theirs;
    peer_table.max_links = std::min<size_t>(peer_table.max_links, in.number());
    peer.on_my_network_stack = their_kernel == kernel && their_stack == stack;
    if (peer.on_my_network_stack) peer.unix_name = unix_name_of(peer_table, rank);
    if (their_kernel == kernel) neighbours_cpus.push_back(in.bytes());
  }
  peer_table.oversubscribed = neighbours_cpus.size() > cores_for(neighbours_cpus);
}

// The second exchange, which only a job on several nodes needs.
void publish_addresses(PeerTable& peer_table, const frames::Assignment& assignment,
                       Bootstrap& bootstrap, Acceptor& acceptor, const CancelCheck& check_cancel) {
  const bool loopback_only =
      std::ranges::all_of(peer_table.by_rank, &PeerAddress::on_my_network_stack);
  Fd listener = open_tcp_listener(loopback_only, assignment.first_port, assignment.last_port);
  std::string mine;
  WireWriter(mine).number(bound_port(listener.get()));
  acceptor.listen(std::move(listener), false);
  if (!loopback_only) {
    for (const auto& text :
         offered_addresses(assignment, peer_table.by_rank[peer_table.rank].host)) {
      WireWriter(mine).bytes(text);
    }
  }

  const auto all = exchange_all(bootstrap, mine, peer_table.by_rank.size(), check_cancel);
  for (size_t rank = 0; rank < all.size(); ++rank) {
    WireReader in(all[rank]);
    PeerAddress& peer = peer_table.by_rank[rank];
    peer.port = static_cast<uint16_t>(in.number());
    while (!in.done()) {
      if (const auto address = IpAddress::parse(std::string(in.bytes()))) {
        peer.addresses.push_back(*address);
      }
    }
  }
}

}  // namespace

PeerTable discover_peers(const frames::Assignment& assignment, const Settings& settings,
                         Bootstrap& bootstrap, Acceptor& acceptor,
                         const CancelCheck& check_cancel) {
  const auto is_named = [&](size_t host) { return host < assignment.host_names.size(); };
  if (assignment.secret.size() != frames::kSecretBytes ||
      static_cast<size_t>(assignment.rank) >= assignment.host_of_rank.size() ||
      !std::ranges::all_of(assignment.host_of_rank, is_named)) {
    fail(ErrorKind::system, "the rendezvous gave a malformed assignment");
  }
  PeerTable peer_table{assignment.rank, assignment.generation, assignment.secret};
  peer_table.fusion_threshold = settings.fusion_threshold;
  peer_table.autotune = settings.autotune;
  peer_table.max_links = half_of_open_files_limit();
  exchange_placement(peer_table, assignment, bootstrap, acceptor, check_cancel);
  acceptor.expect_callers(std::min(peer_table.by_rank.size(), peer_table.max_links));
  if (std::ranges::any_of(peer_table.by_rank, [](const PeerAddress& c) { return c.node != 0; })) {
    publish_addresses(peer_table, assignment, bootstrap, acceptor, check_cancel);
  }
  return peer_table;
}

}  // namespace hvd
