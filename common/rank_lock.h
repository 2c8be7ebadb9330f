// A worker's children inherit the variables that give it its rank. So the process that has the rank
// holds a lock that is named after those variables: an abstract socket, which ends with it.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

namespace hvd {

// The launcher whose variables give a process its rank.
enum class RankSource { hvdrun, torch, pmi, pmix, slurm };

// Returns "" if this process has no rank from that source.
std::string rank_lock_name(RankSource source);

// Returns the process that holds that lock, if it is one of this user's.
std::optional<pid_t> rank_lock_holder(const std::string& name);

// Returns whether this process is the child of a rank, and not a rank itself.
bool is_rank_taken();

}  // namespace hvd
