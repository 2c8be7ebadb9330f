// The variables that workers get.
#pragma once

#include <span>

#include "common/process.h"
#include "config/job_spec.h"
#include "launcher/policy/placement.h"

namespace hvd {

// The patterns are globs, as in a shell.
void erase_matching(Environment& variables, std::span<const char* const> patterns);

// The launcher's variables without those that describe its own host or login.
Environment portable_variables(Environment own);

// The launcher's variables that go to other hosts by that route. The jobs of a standing agent share
// an account and can read each other's variables, so it gets only listed names that hold no
// secrets. A node that runs its own hvdrun gets none.
Environment forwarded_variables(Environment own, Via via);

// The variables that the job sets on this host. They override inherited ones.
Environment job_variables(const JobSpec& spec, const Host& host);

// The variables that say which rank a worker is. They override all others.
Environment rank_variables(const Placement& placement, int rank, bool torch_env);
// Where a node's ranks stand among those of the nodes with its --role.
struct RoleRanks {
  int first = 0;
  int size = 0;
};
RoleRanks role_ranks(const std::vector<Host>& nodes, int node);
// The rank variables that torchrun would set.
Environment torch_variables(const RankSlot& slot, const RankSlot& first_on_host, int rank,
                            int size);

}  // namespace hvd
