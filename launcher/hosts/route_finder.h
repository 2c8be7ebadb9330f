// Finds the network variables (launcher/hosts/routes.h) of each host of an elastic job, before its
// first workers start. NCCL reads them once in a process's life, so they must also suit the hosts
// that come later: loopback serves only a job that can never leave its machine.
//
// A host listens for probes only until its workers start, because they may need its port. So
// newcomers are probed, by each other and by the hosts that already run.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/hosts/routes.h"

namespace hvd {

bool may_have_several_hosts(const JobSpec& spec);

class RouteFinder {
 public:
  struct Handlers {
    // Called again for a host whose variables turn out to be wrong.
    std::function<void(int host, Environment variables)> on_found;
    std::function<void(const std::string& text)> warn;
  };

  RouteFinder(EventLoop& loop, const JobSpec& spec, HostPool& pool, Handlers handlers)
      : loop_(loop), spec_(spec), pool_(pool), handlers_(std::move(handlers)) {}

  // Workers are about to start on these hosts. Those that it has seen before cost nothing.
  void find(const std::vector<int>& hosts);
  void take_answer(int host, const pb::Probed& answer);
  // The host's agent is gone.
  void forget(int host);

 private:
  // One runs at a time, since an answer does not say which probe it is for. It ends when every
  // prober has answered, which takes an agent a few seconds at most, or has been lost.
  struct Round {
    std::set<int> newcomers;
    std::set<int> probers;
    std::optional<RingProbe> probe;  // None while the launcher itself probes.
    bool warned = false;
  };

  void begin_round();
  void probe_from_launcher(int host);
  void end_round_if_answered();
  void settle(int host, std::vector<pb::Address> addresses);
  void settle_on_this_machine(int host);
  void check_guesses(int host, const std::vector<pb::Address>& reached);

  EventLoop& loop_;
  const JobSpec& spec_;
  HostPool& pool_;
  Handlers handlers_;
  std::set<int> recorder_;              // The hosts that have had workers, or are about to.
  std::set<int> waiting_;               // Those that need a round.
  std::map<int, std::string> guesses_;  // Interfaces that no other host has confirmed.
  std::shared_ptr<Round> round_;
};

}  // namespace hvd
