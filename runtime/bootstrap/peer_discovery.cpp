#include "runtime/bootstrap/bootstrap.h"

#include <sys/resource.h>

#include <algorithm>
#include <map>

#include "common/local_socket.h"
#include "common/tcp.h"
#include "common/wire.h"
#include "runtime/base/machine.h"
#include "runtime/transport/tcp/crypto.h"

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
    fail(ErrorKind::system, "the bootstrap reached ", all.size(), " ranks instead of ", size);
  }
  return all;
}

void write_autotune(WireWriter& out, const Autotune& autotune) {
  out.number(autotune.enabled ? 1 : 0).number(autotune.warmup_samples);
  out.number(autotune.steps_per_sample).number(autotune.max_samples);
}

Autotune read_autotune(WireReader& in) {
  return {.enabled = in.number() != 0,
          .warmup_samples = in.number(),
          .steps_per_sample = in.number(),
          .max_samples = in.number()};
}

// Nobody outside the job can guess the name, and so take it first. Random names would do too, but
// would be most of what is left of an exchange once it is compressed.
std::string unix_name_of(const PeerTable& table, size_t rank) {
  std::string message(1, 'U');  // A handshake's proofs and keys begin with other letters.
  WireWriter(message).number(table.generation).number(rank);
  return "hvdrun-rank-" + to_hex(derive_key(table.secret, message));
}

// The first exchange tells which ranks share a kernel, a network stack and cores.
void exchange_placement(PeerTable& table, const frames::Assignment& assignment,
                        Bootstrap& bootstrap, Acceptor& acceptor, const CancelCheck& check_cancel) {
  const size_t size = assignment.host_of_rank.size();
  const std::string kernel = kernel_id();
  const std::string stack = network_stack_id();
  if (size > 1) acceptor.listen(listen_locally(unix_name_of(table, table.rank)), true);
  std::string mine;
  WireWriter(mine).bytes(kernel).bytes(stack);
  write_autotune(WireWriter(mine).number(table.fusion_threshold), table.autotune);
  WireWriter(mine).number(table.max_links).bytes(usable_cpus());

  std::map<std::tuple<int, std::string_view, std::string_view>, int> nodes;
  std::vector<std::string_view> neighbours_cpus;
  const std::vector<std::string> all = exchange_all(bootstrap, mine, size, check_cancel);
  for (size_t rank = 0; rank < size; ++rank) {
    WireReader in(all[rank]);
    const int host = assignment.host_of_rank[rank];
    const std::string_view their_kernel = in.bytes();
    const std::string_view their_stack = in.bytes();
    PeerAddress& peer = table.by_rank.emplace_back();
    peer.node =
        nodes.emplace(std::tuple(host, their_kernel, their_stack), nodes.size()).first->second;
    peer.host = assignment.host_names.at(host);
    table.fusion_threshold = std::min<size_t>(table.fusion_threshold, in.number());
    if (const Autotune theirs = read_autotune(in); rank == 0) table.autotune = theirs;
    table.max_links = std::min<size_t>(table.max_links, in.number());
    peer.on_my_network_stack = their_kernel == kernel && their_stack == stack;
    if (peer.on_my_network_stack && size > 1) peer.unix_name = unix_name_of(table, rank);
    if (their_kernel == kernel) neighbours_cpus.push_back(in.bytes());
  }
  table.oversubscribed = neighbours_cpus.size() > cores_for(neighbours_cpus);
}

// Only a job on several nodes needs this second exchange.
void publish_addresses(PeerTable& table, const frames::Assignment& assignment, Bootstrap& bootstrap,
                       Acceptor& acceptor, const CancelCheck& check_cancel) {
  const bool loopback_only = std::ranges::all_of(table.by_rank, &PeerAddress::on_my_network_stack);
  Fd listener = open_tcp_listener(loopback_only, assignment.first_port, assignment.last_port);
  std::string mine;
  WireWriter(mine).number(bound_port(listener.get()));
  acceptor.listen(std::move(listener), false);
  if (!loopback_only) {
    for (const auto& text : offered_addresses(assignment, table.by_rank[table.rank].host)) {
      WireWriter(mine).bytes(text);
    }
  }

  const auto all = exchange_all(bootstrap, mine, table.by_rank.size(), check_cancel);
  for (size_t rank = 0; rank < all.size(); ++rank) {
    WireReader in(all[rank]);
    PeerAddress& peer = table.by_rank[rank];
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
    fail(ErrorKind::system, "the bootstrap gave a malformed assignment");
  }
  PeerTable table{assignment.rank, assignment.generation, assignment.secret};
  table.fusion_threshold = settings.fusion_threshold;
  table.autotune = settings.autotune;
  rlimit files{};
  if (::getrlimit(RLIMIT_NOFILE, &files) != 0) fail_errno("cannot read the limit on open files");
  table.max_links = files.rlim_cur / 2;  // The rest is for the program and other process sets.
  exchange_placement(table, assignment, bootstrap, acceptor, check_cancel);
  acceptor.expect_clients(std::min(table.by_rank.size(), table.max_links));
  if (std::ranges::any_of(table.by_rank, [](const PeerAddress& c) { return c.node != 0; })) {
    publish_addresses(table, assignment, bootstrap, acceptor, check_cancel);
  }
  return table;
}

}  // namespace hvd
