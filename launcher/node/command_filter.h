// What a node takes from its job's launcher, which may have proved nothing: ranks and addresses.
// The command, the directory and all other variables are the node's own.
#pragma once

#include <string>

#include "config/job_spec.h"
#include "proto/control.pb.h"

namespace hvd {

// Returns what the node's agent may get of the command. It throws for one that no launcher sends.
// The one host of `spec` is the node.
pb::Command filter_command(pb::Command command, const JobSpec& spec);

// Returns text from the network as one line that is safe to show.
std::string printable(std::string text);

}  // namespace hvd
