// The command lines that start an agent on another host, and what their failures mean.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/process.h"
#include "config/job_spec.h"
#include "launcher/policy/host_error.h"

namespace hvd {

// The command that runs `sh` on the host, through ssh or its substitute. That one word means the
// same whether or not a shell reads it on the way. The rest goes to its standard input.
std::vector<std::string> remote_shell(const JobSpec::Connect& connect, const Host& host);

// One line for that `sh`. It replaces the shell with `hvdrun ARGUMENT`.
std::string agent_script(const JobSpec::Connect& connect, const std::string& argument);

// A process that has ended without an agent's greeting.
struct FailedStart {
  std::string program;
  std::optional<ExitStatus> status;  // None if the program's status tells nothing.
  std::string errors;                // The end of what it wrote.
  bool is_ssh = false;  // It is ssh, or stands in for ssh and so may pass its status on.
};

HostError diagnose(const JobSpec::Connect& connect, const FailedStart& start);

// The nodes on which srun says, in `errors`, that a task has ended.
std::vector<std::pair<std::string, ExitStatus>> srun_exits(const std::string& errors);

// What to do about a host without a matching hvdrun.
std::string installation_fix();

}  // namespace hvd
