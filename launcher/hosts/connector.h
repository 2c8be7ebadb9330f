// Gets an agent running on each host, and hands over a socket to it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "common/event_loop.h"
#include "config/job_spec.h"
#include "launcher/hosts/remote_command.h"

namespace hvd {

// Logins under way at once. More would only queue for this machine's processors.
inline constexpr int kFanOut = 64;

class Connector {
 public:
  // Each host gets one of these, within the start timeout. Hosts are indices into the job's.
  struct Handlers {
    // `local`: the agent is our own child, and so has our variables already.
    std::function<void(int host, Fd socket, bool local)> on_reached;
    std::function<void(int host, const HostError&)> on_failed;
  };

  virtual ~Connector() = default;

  // The latest that is known of a host's trouble, if anything.
  virtual std::string trouble(int host) = 0;
  // Why a host that was reached only to be checked would refuse the job itself.
  virtual std::optional<HostError> shortage(int /*host*/) { return std::nullopt; }
  // Whether every process that it started has ended.
  [[nodiscard]] virtual bool idle() const = 0;
};

// One process for each host: the agent itself on this machine, else ssh or its substitute.
std::unique_ptr<Connector> connect_each(EventLoop& loop, const JobSpec& spec,
                                        Connector::Handlers handlers);

// One srun for all the hosts.
std::unique_ptr<Connector> connect_through_srun(EventLoop& loop, const JobSpec& spec,
                                                Connector::Handlers handlers);

// Claims slots and GPUs of each host's standing agent, unless it is `only_looking`.
std::unique_ptr<Connector> connect_to_standing_agents(EventLoop& loop, const JobSpec& spec,
                                                      bool only_looking,
                                                      Connector::Handlers handlers);

// For a host that has used up the start timeout. The last two say what is known, if anything.
HostError timed_out(const JobSpec::Connect& connect, const std::string& trouble,
                    const std::string& fix);

// Whether we run in a Slurm batch script, outside any step.
bool in_batch_script();
// Whether we do, and the job has no other host than the script's node.
bool is_batch_node_alone(const JobSpec& spec);

// Whether the name is plainly this machine's, without asking a resolver.
bool is_own_name(const Host& host);

}  // namespace hvd
