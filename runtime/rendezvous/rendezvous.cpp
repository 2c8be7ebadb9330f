#include "runtime/rendezvous/rendezvous.h"

#include "common/address.h"
#include "common/error.h"
#include "common/random.h"
#include "runtime/base/settings.h"
#include "runtime/rendezvous/agent.h"

namespace hvd {
namespace {

class Alone final : public Rendezvous {
 public:
  frames::Assignment join(const Checkpoint& /*checkpoint*/) override {
    frames::Assignment assignment;
    assignment.secret = random_bytes(frames::kSecretBytes);
    assignment.host_names = {host_name()};
    assignment.host_of_rank = {0};
    return assignment;
  }
  std::vector<std::string> exchange(const std::string& mine,
                                    const Checkpoint& /*checkpoint*/) override {
    return {mine};
  }
};

}  // namespace

std::unique_ptr<Rendezvous> find_rendezvous() {
  const std::string agent = environment_text(frames::kAgentVariable);
  if (!agent.empty()) return agent_rendezvous(agent, environment_text(frames::kWorkerVariable));

  // Training as N separate jobs of one would look like success.
  for (const char* name :
       {"HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const std::string size = environment_text(name);
    if (std::strtol(size.c_str(), nullptr, 10) > 1) {
      fail(ErrorKind::invalid_argument, name, "=", size, " says that this process is one of ", size,
           " ranks, but it has no way to find the others. Start the job with hvdrun, or unset the "
           "variable to run alone");
    }
  }
  return std::make_unique<Alone>();
}

}  // namespace hvd
