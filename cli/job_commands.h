// The subcommands that look at jobs, and stop them.
#pragma once

#include "cli/subcommand.h"
#include "launcher/history/store.h"

namespace hvd {

// These two serve a subcommand that needs a running launcher. `lack` completes "job X has ended, so
// it has ...". The first throws unless that launcher is on this machine.
StoredJob find_local_job(const std::string& operand, const std::string& command,
                         const std::string& lack);
[[noreturn]] void fail_without_answer(const StoredJob& job, const std::string& lack);

Subcommand jobs_subcommand();
Subcommand status_subcommand();
Subcommand logs_subcommand();
Subcommand attach_subcommand();
Subcommand wait_subcommand();
Subcommand stacks_subcommand();
Subcommand stop_subcommand();

}  // namespace hvd
