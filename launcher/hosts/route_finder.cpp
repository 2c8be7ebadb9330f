#include "launcher/hosts/route_finder.h"

#include <algorithm>
#include <utility>

#include "agent/probe.h"
#include "common/address.h"
#include "common/io.h"
#include "common/strings.h"
#include "common/text.h"

namespace hvd {
namespace {

using Addresses = std::vector<pb::Address>;

Addresses offered_by(const pb::Prepared& report) {
  return {report.listener().addresses().begin(), report.listener().addresses().end()};
}

Addresses on_interface(Addresses addresses, const std::string& name) {
  std::erase_if(addresses, [&](const pb::Address& one) { return one.interface() != name; });
  return addresses;
}

// That of this machine's default route, or "". The kernel lists the lowest metric first.
std::string default_interface() {
  for (const std::string& line : split(text_if_readable("/proc/net/route"), '\n')) {
    const std::vector<std::string> words = split_words(line);
    if (words.size() > 7 && words[7] == "00000000") return words[0];
  }
  for (const std::string& line : split(text_if_readable("/proc/net/ipv6_route"), '\n')) {
    const std::vector<std::string> words = split_words(line);
    if (words.size() > 9 && words[1] == "00" && words[9] != "lo") return words[9];
  }
  return "";
}

// Those of this machine's addresses that share a subnet with one of `others`.
Addresses neighbours_of(const Addresses& others) {
  Addresses found;
  for (const InterfaceAddress& own : interface_addresses()) {
    const bool near = std::ranges::any_of(others, [&](const pb::Address& other) {
      const auto address = IpAddress::parse(other.ip());
      return address && address->in_subnet(own.address, own.prefix);
    });
    if (near) found.emplace_back().set_interface(own.interface);
  }
  return found;
}

bool user_has_chosen(const JobSpec& spec) {
  return spec.env.contains(kNcclInterfaces) || current_environment().contains(kNcclInterfaces);
}

}  // namespace

bool may_have_several_hosts(const JobSpec& spec) {
  return !spec.elastic.discovery_script.empty() || spec.hosts.size() > 1;
}

void RouteFinder::find(const std::vector<int>& hosts) {
  for (const int host : hosts) {
    if (recorder_.insert(host).second) waiting_.insert(host);
  }
  begin_round();
}

void RouteFinder::begin_round() {
  if (round_ || waiting_.empty()) return;
  std::set<int> newcomers = std::exchange(waiting_, {});
  const auto is_local = [this](int host) { return pool_.is_local(host); };
  const bool local = std::ranges::all_of(recorder_, is_local);
  const bool complete =
      spec_.elastic.discovery_script.empty() && recorder_.size() >= spec_.hosts.size();
  if (complete && (local || recorder_.size() == 1)) {
    for (const int host : newcomers) settle(host, {loopback_address()});
  } else if (local) {
    for (const int host : newcomers) settle_on_this_machine(host);
  } else if (recorder_.size() == 1) {
    probe_from_launcher(*recorder_.begin());
  } else {
    RingProbe probe(pool_, {recorder_.begin(), recorder_.end()}, newcomers);
    round_ = std::make_shared<Round>(Round{std::move(newcomers)});
    for (const int host : recorder_) {
      if (probe.targets()[host].empty()) continue;
      pool_.begin_probe(host, probe.targets()[host]);
      round_->probers.insert(host);
    }
    round_->probe = std::move(probe);
  }
}

// The launcher's machine stands in for the hosts that are still to come.
void RouteFinder::probe_from_launcher(int host) {
  const Addresses offered = offered_by(pool_.report(host));
  if (offered.empty() || on_interface(offered, offered[0].interface()).size() == offered.size()) {
    return settle(host, offered);
  }
  round_ = std::make_shared<Round>(Round{{host}});
  pb::Probe request;
  *request.add_targets() = pool_.report(host).listener();
  loop_.in_background([this, host, offered, request, round = std::weak_ptr(round_)]() -> Callback {
    const pb::Probed answer = probe_targets(request);
    Addresses reached;
    for (int i = 0; i < std::ssize(offered); ++i) {
      if (std::ranges::count(answer.targets(0).addresses(), i) > 0) reached.push_back(offered[i]);
    }
    return [this, host, reached, round] {
      if (round.expired()) return;
      if (std::exchange(round_, nullptr)->newcomers.contains(host)) settle(host, reached);
      begin_round();
    };
  });
}

void RouteFinder::take_answer(int host, const pb::Probed& answer) {
  if (!round_ || !round_->probe || round_->probers.erase(host) == 0) return;
  for (const int target : round_->probe->take_answer(host, answer)) {
    if (!round_->newcomers.contains(target) || std::exchange(round_->warned, true)) continue;
    const HostError obstacle = no_route(pool_.address(host).name, pool_.address(target).name,
                                        pool_.report(target).listener());
    handlers_.warn(with_fix(obstacle.text, obstacle.fix));
  }
  end_round_if_answered();
}

void RouteFinder::forget(int host) {
  recorder_.erase(host);
  waiting_.erase(host);
  guesses_.erase(host);
  if (!round_) return;
  round_->newcomers.erase(host);
  round_->probers.erase(host);
  end_round_if_answered();
}

void RouteFinder::end_round_if_answered() {
  if (!round_->probe || !round_->probers.empty()) return;
  const RingProbe probe = std::move(*round_->probe);
  const std::set<int> newcomers = std::move(round_->newcomers);
  round_.reset();
  for (const int host : newcomers) {
    const auto reached = probe.reachable(host);
    if (!reached) {
      waiting_.insert(host);  // Its neighbours were lost, so it gets others.
      continue;
    }
    if (!pool_.is_local(host)) check_guesses(host, *reached);
    settle(host, *reached);
  }
  begin_round();
}

// Without an address, the interfaces that the user named are still better than NCCL's own choice.
void RouteFinder::settle(int host, std::vector<pb::Address> addresses) {
  const pb::Prepared& report = pool_.report(host);
  if (addresses.empty() && !spec_.network.interfaces.empty()) addresses = offered_by(report);
  handlers_.on_found(host, nccl_variables(addresses, report));
}

// Nobody can probe a job that is so far only on the launcher's machine. NCCL prefers InfiniBand's
// interfaces by itself, and would otherwise take any bridge or tunnel that is not Docker's.
void RouteFinder::settle_on_this_machine(int host) {
  const Addresses offered = offered_by(pool_.report(host));
  const bool infiniband = std::ranges::any_of(
      offered, [](const pb::Address& one) { return one.interface().starts_with("ib"); });
  if (infiniband || !spec_.network.interfaces.empty()) return settle(host, {});
  const Addresses guess = on_interface(offered, default_interface());
  if (!guess.empty()) guesses_[host] = guess[0].interface();
  settle(host, guess);
}

void RouteFinder::check_guesses(int host, const std::vector<pb::Address>& reached) {
  if (guesses_.empty() || reached.empty()) return;
  const Addresses right = neighbours_of(reached);
  for (const auto& [local, guess] : std::exchange(guesses_, {})) {
    if (right.empty() || !on_interface(right, guess).empty() || user_has_chosen(spec_)) continue;
    handlers_.warn(cat("the workers on ", pool_.address(local).name, " started with ",
                       kNcclInterfaces, '=', guess, ", but ", pool_.address(host).name,
                       " is on the network of ", right[0].interface(),
                       "; if NCCL cannot connect, name the interfaces in --network-interfaces"));
    settle(local, right);
  }
}

}  // namespace hvd
