// What a job is. Flags, job files and scheduler allocations all come down to this.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/process.h"

namespace hvd {

inline constexpr int kMaxHosts = 65536;
inline constexpr int kMaxRanks = 1 << 20;
inline constexpr int kMaxRanksPerHost = 4096;
inline constexpr int kMaxRestarts = 1'000'000;

struct Host {
  std::string name;
  std::optional<int> slots;  // None: no count was given.
  std::string user;          // Empty, like a port of 0, leaves it to ssh.
  int port = 0;
  std::vector<std::string> gpus;  // Its CUDA_VISIBLE_DEVICES, unless empty.

  bool operator==(const Host&) const = default;
};

// How agents on other hosts are started.
enum class Via { unset, ssh, srun, command, agent };

struct PortRange {
  int first = 0;  // Zeros leave the choice to the kernel.
  int last = 0;
};

// Durations are in seconds.
struct JobSpec {
  std::string name;
  std::vector<std::string> command;
  std::optional<int> np;  // None: one rank for each slot.
  std::vector<Host> hosts;
  std::optional<int> slots_per_host;
  bool oversubscribe = true;

  std::string workdir;
  bool workdir_required = false;  // Otherwise a host that lacks it gets a warning.
  Environment env;
  std::optional<bool> torch_env;                // None: see sets_torch_env().
  std::map<std::string, std::string> settings;  // By Setting::path, as users write the values.

  struct Software {
    std::string conda;
    std::string venv;
    std::string expect;
  } software;

  struct Connect {
    Via via = Via::unset;
    int port = 0;
    std::string identity_file;
    std::string credentials;  // For standing agents.
    std::vector<std::string> ssh_arguments;
    std::vector<std::string> command;  // A substitute for ssh.
    std::string remote_hvdrun;
    double start_timeout = 30;
  } connect;

  struct Network {
    std::vector<std::string> interfaces;
    PortRange ports;
  } network;

  struct Output {
    std::string directory;
    bool timestamps = false;
    bool prefix = true;
    std::vector<int> ranks;  // Those that are shown, in order. Empty: all.
  } output;

  struct Elastic {
    struct Cooldown {
      double shortest = 0;
      double longest = 0;
    };

    std::string discovery_script;  // A shell command.
    std::optional<int> min_np;     // None: np.
    std::optional<int> max_np;     // None: no limit.
    double timeout = 600;
    std::optional<int> reset_limit;
    std::optional<Cooldown> cooldown;  // None: a blacklisted host never returns.

    [[nodiscard]] bool wanted() const { return !discovery_script.empty() || min_np; }
  } elastic;

  bool bind = false;
  double grace_period = 30;
  double failure_timeout = 30;
  int restarts = 0;

  // torchrun's variables describe ranks that never change.
  [[nodiscard]] bool sets_torch_env() const { return torch_env.value_or(!elastic.wanted()); }
};

}  // namespace hvd
