// One srun starts the agents of all nodes, which costs Slurm's controller a single step. It has
// one pair of streams for them all, so they call back.
#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <list>
#include <map>

#include "common/error.h"
#include "common/io.h"
#include "common/resource_limits.h"
#include "common/strings.h"
#include "common/tcp.h"
#include "launcher/hosts/agent_starter.h"
#include "launcher/hosts/connector.h"
#include "launcher/output/log.h"
#include "launcher/policy/worker_environment.h"
#include "proto/greeting.h"
#include "rpc/reverse_connection.h"

namespace hvd {
namespace {

// These would shape our step as the job's own tasks are shaped. An agent needs the whole of its
// node's share, and workers get them back with the launcher's other variables.
constexpr const char* kStepShapes[] = {"S*_CPUS_PER_TASK", "SLURM_*_PER_TASK", "SLURM_NTASKS_PER_*",
                                       "SLURM_C*U_BIND*",  "SLURM_GPU_BIND",   "SLURM_DISTRIBUTION",
                                       "SLURM_EXACT",      "SLURM_STD*MODE"};

std::string node_name(const Host& host) {
  const char* own = std::getenv("SLURMD_NODENAME");
  return own != nullptr && is_own_name(host) ? own : host.name;
}

ProcessSpec srun_process(const JobSpec& spec) {
  std::vector<std::string> names;
  names.reserve(spec.hosts.size());
  for (const Host& host : spec.hosts) names.push_back(node_name(host));
  ProcessSpec process{
      .arguments = {"srun", "--job-name=hvdrun", cat("--nodes=", names.size()),
                    cat("--ntasks=", names.size()), "--ntasks-per-node=1",
                    "--nodelist=" + join(names, ","), "--cpu-bind=none", "--mpi=none",
                    "--export=ALL",
                    // The launcher decides what the loss of an agent or a node means.
                    "--kill-on-bad-exit=0", "--wait=0", "--no-kill", "/bin/sh"},
      .environment = portable_variables(current_environment()),
      // On SIGTERM, srun would kill the step even while Slurm gives it time to end.
      .signal_when_orphaned = SIGKILL};
  erase_matching(process.environment, kStepShapes);
  // As variables, because a Slurm before 20.11 would refuse them as options.
  process.environment["SLURM_OVERLAP"] = process.environment["SLURM_WHOLE"] = "1";
  // The step would otherwise get one task's GPUs, or be refused for having too few of the job's.
  const std::string gpus = value_of(current_environment(), "SLURM_GPUS_ON_NODE");
  if (is_batch_node_alone(spec) && parse_integer(gpus) > 0) {
    process.environment.erase("SLURM_GPUS");
    process.arguments.insert(process.arguments.end() - 1, "--gpus-per-node=" + gpus);
  }
  return process;
}

std::vector<std::string> own_addresses(const JobSpec& spec) {
  if (is_batch_node_alone(spec)) return {"127.0.0.1"};
  std::vector<std::string> allowed;
  std::vector<std::string> all;
  for (const InterfaceAddress& own : interface_addresses()) {
    if (own.address.is_loopback()) continue;
    all.push_back(own.address.text());
    if (is_allowed(spec.network.interfaces, own)) allowed.push_back(all.back());
  }
  // A login node may lack the network that the ranks are to use.
  if (allowed.empty()) allowed = std::move(all);
  allowed.emplace_back("127.0.0.1");
  return allowed;
}

class SrunConnector : public Connector {
 public:
  SrunConnector(EventLoop& loop, const JobSpec& spec, Handlers handlers)
      : loop_(loop), spec_(spec), handlers_(std::move(handlers)), deadline_(loop), watch_(loop) {
    for (int host = 0; host < std::ssize(spec.hosts); ++host)
      awaited_[node_name(spec.hosts[host])] = host;
    if (awaited_.size() < spec.hosts.size()) {
      fail(ErrorKind::invalid_argument, "srun cannot tell hosts apart by user or port");
    }
    const auto on_call = [this, &loop, alive = std::weak_ptr(alive_)](Fd socket) {
      loop.post([this, alive, call = std::make_shared<Fd>(std::move(socket))] {
        if (!alive.expired()) greet(std::move(*call));
      });
    };
    const PortRange& ports = spec.network.ports;
    listener_.emplace(open_tcp_listener(is_batch_node_alone(spec), ports.first, ports.last),
                      on_call);
    retry_at_limit([this] { start_srun(); });
    deadline_.start(std::chrono::duration<double>(spec.connect.start_timeout), [this] {
      fail_all({cat("no agent called back in ", spec_.connect.start_timeout, " s: ", trouble(0)),
                "check that the nodes can connect to this one, or raise --start-timeout"});
    });
    watch_for_exits();
  }

  std::string trouble(int /*host*/) override { return last_lines(srun_->errors()); }
  [[nodiscard]] bool idle() const override { return !srun_->running(); }

 private:
  void start_srun() {
    // srun copies its standard input to every task, which keeps the secret out of any argument.
    auto [script, script_end] = make_pipe();
    write_all(script_end.get(),
              cat("export ", kTicketVariable, "=\"", listener_->ticket(own_addresses(spec_)),
                  " $SLURMD_NODENAME\"; ", agent_script(spec_.connect, kCallBackArgument), '\n'));
    ProcessSpec process = srun_process(spec_);
    process.input = script.get();
    log_progress("reaching the hosts: " + shell_join(process.arguments));
    srun_.emplace(loop_, std::move(process), [this](ExitStatus status) {
      fail_all(diagnose(spec_.connect, "srun", status, srun_->errors()));
    });
  }

  void greet(Fd socket) {
    readers_.emplace_back(loop_, std::move(socket), [this](Greeting greeting) {
      const auto host = take(greeting.host);
      if (!host) return;
      if (greeting.mismatch) return handlers_.on_failed(*host, *greeting.mismatch);
      handlers_.on_reached(*host, std::move(greeting.socket), false);
    });
  }

  // srun goes on while any task does.
  void watch_for_exits() {
    const std::string errors = srun_->errors();
    for (const auto& [name, status] : srun_exits(errors)) {
      const auto host = take(name);
      if (host) handlers_.on_failed(*host, diagnose(spec_.connect, "its task", status, errors));
    }
    if (awaited_.empty()) return;
    watch_.start(std::chrono::milliseconds(200), [this] { watch_for_exits(); });
  }

  void fail_all(const HostError& obstacle) {
    while (!awaited_.empty()) handlers_.on_failed(*take(awaited_.begin()->first), obstacle);
  }

  // The host's index, if it was still awaited.
  std::optional<int> take(const std::string& name) {
    const auto entry = awaited_.extract(name);
    if (awaited_.empty()) {
      listener_->stop();
      deadline_.cancel();
    }
    return entry ? std::optional(entry.mapped()) : std::nullopt;
  }

  EventLoop& loop_;
  const JobSpec& spec_;
  Handlers handlers_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();
  std::map<std::string, int> awaited_;
  std::optional<ReverseListener> listener_;
  std::optional<ChildProcess> srun_;
  std::list<GreetingReader> readers_;
  Timer deadline_;
  Timer watch_;
};

}  // namespace

std::unique_ptr<Connector> connect_through_srun(EventLoop& loop, const JobSpec& spec,
                                                Connector::Handlers handlers) {
  return std::make_unique<SrunConnector>(loop, spec, std::move(handlers));
}

}  // namespace hvd
