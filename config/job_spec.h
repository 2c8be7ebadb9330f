// What a job is. Flags, job files and scheduler allocations all come down to this.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <utility>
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
  std::string role;               // The --role of a node's own hvdrun.
  int node = 0;                   // Tells such nodes apart, since their names may be equal.

  bool operator==(const Host&) const = default;
};

// How agents on other hosts are started. With `node`, each host's own hvdrun starts its agent.
enum class Via { unset, ssh, srun, command, agent, qrsh, pbsdsh, blaunch, node };
// The ways that --via can name.
inline constexpr std::array kViaNames{
    std::pair{"ssh", Via::ssh},        std::pair{"agent", Via::agent},
    std::pair{"srun", Via::srun},      std::pair{"qrsh", Via::qrsh},
    std::pair{"pbsdsh", Via::pbsdsh},  std::pair{"blaunch", Via::blaunch},
    std::pair{"command", Via::command}};

struct PortRange {
  int first = 0;  // Zeros leave the choice to the kernel.
  int last = 0;
};

struct NodeRange {
  int min = 0;  // Zeros mean that none was given.
  int max = 0;

  bool operator==(const NodeRange&) const = default;
};

struct Endpoint {
  std::string host;
  int port = 0;  // Zero means that none was given.

  bool operator==(const Endpoint&) const = default;
};

// Some of the workers' streams. A mask has 1 for standard output, and 2 for standard error.
struct StreamSet {
  int mask = 0;
  std::map<int, int> mask_by_local_rank;

  [[nodiscard]] bool empty() const { return mask == 0 && mask_by_local_rank.empty(); }
  [[nodiscard]] bool has(int local_rank, bool is_stderr) const {
    const auto own = mask_by_local_rank.find(local_rank);
    return ((own == mask_by_local_rank.end() ? mask : own->second) & (is_stderr ? 2 : 1)) != 0;
  }
};

// Durations are in seconds.
struct JobSpec {
  std::string name;
  std::vector<std::string> command;
  std::optional<int> np;  // None: one rank for each slot.
  std::vector<Host> hosts;
  std::vector<Host> spare_hosts;  // Resolving moves here the listed hosts that get no rank.
  std::optional<int> slots_per_host;
  bool oversubscribe = true;
  bool queue = false;  // The job waits for slots on standing agents.

  std::string workdir;
  bool workdir_required = false;  // Otherwise a host that lacks it gets a warning.
  bool sync = false;              // Hosts that do not share it get a copy.
  Environment env;
  std::optional<bool> torch_env;                // None: see sets_torch_env().
  std::map<std::string, std::string> settings;  // By Setting::path, as users write the values.

  bool inject = true;

  // torchrun's options that say how a job's nodes meet.
  struct Nodes {
    bool standalone = false;
    NodeRange count;
    std::string ranks;  // On each node: a number, or "gpu", "cpu" or "auto".
    std::optional<int> rank;
    std::string master_address;
    int master_port = 0;
    std::string backend;
    Endpoint endpoint;
    std::string id;
    std::string local_address;

    bool operator==(const Nodes&) const = default;
  } nodes;

  // The rest of torchrun's options, other than those for output.
  struct Torchrun {
    std::string role = "default";
    bool module = false;
    bool no_python = false;
    bool virtual_local_rank = false;
    std::optional<bool> is_host;  // Whether this node listens at the endpoint.
    double join_timeout = 600;
    double last_call = 5;
    std::string secret_file;
  } torchrun;
  // Resolving sets this if the job's options describe only the node that they are given on.
  bool is_per_node = false;

  struct Software {
    std::string conda;
    std::string venv;
    std::string expect;
  } software;

  struct BurnIn {
    bool enabled = false;
    double threshold = 0.6;  // A host is slow below this share of the typical rate.
  } burn_in;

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
    std::vector<int> ranks;        // Those that are shown, in order. Empty: all.
    std::vector<int> local_ranks;  // The same, by local rank.
    std::string log_directory;     // For the two sets that follow.
    StreamSet redirects;
    StreamSet tee;
    std::string tee_prefix = "[${role_name}${local_rank}]:";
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
    std::optional<Cooldown> cooldown;  // None: a host that keeps failing never returns.
    bool drop_stragglers = false;

    [[nodiscard]] bool wanted() const { return !discovery_script.empty() || min_np; }
  } elastic;

  bool bind = false;
  double grace_period = 30;
  double failure_timeout = 30;
  std::optional<double> orphan_timeout;  // None: see orphan_timeout_if().
  int restarts = 0;
  double reboot_timeout = 600;
  bool warm_start = true;
  std::string on_event;  // A shell command.
  std::string metrics;   // Where to serve them, as HOST:PORT.
  double straggler_time = 60;

  [[nodiscard]] double orphan_timeout_if(bool detached) const {
    return orphan_timeout.value_or(detached ? 24 * 3600 : 600);
  }
  [[nodiscard]] bool sets_torch_env() const { return torch_env.value_or(true); }
  [[nodiscard]] bool is_like_torchrun() const { return nodes != Nodes{}; }
  [[nodiscard]] bool may_start_more_workers() const {
    return restarts > 0 || elastic.wanted() || nodes.count.min < nodes.count.max;
  }
  // torchrun's variables describe ranks that never change, so a job that is known to need them is
  // restarted at each new size. In any other elastic job the workers live on.
  [[nodiscard]] bool resizes_in_place() const { return elastic.wanted() && torch_env != true; }
};

}  // namespace hvd
