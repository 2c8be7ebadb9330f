// The command lines that start an agent on another host, and what their failures mean.
#pragma once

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

// `errors` is the end of what `program` wrote before it ended without an agent's greeting.
HostError diagnose(const JobSpec::Connect& connect, const std::string& program, ExitStatus status,
                   const std::string& errors);

// The nodes on which srun says, in `errors`, that a task has ended.
std::vector<std::pair<std::string, ExitStatus>> srun_exits(const std::string& errors);

// What to do about a host without a matching hvdrun.
std::string installation_fix();

}  // namespace hvd
