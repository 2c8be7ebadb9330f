#include "common/rank_lock.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "common/local_socket.h"
#include "common/strings.h"
#include "common/text.h"

namespace hvd {
namespace {

// Returns the values of the variables, or "" if the first is not set.
std::string values_of(std::initializer_list<const char*> variables) {
  std::string values;
  for (const char* variable : variables) {
    const char* value = std::getenv(variable);
    if (value == nullptr && values.empty()) break;
    values += cat(variable, '=', value == nullptr ? "" : value, ' ');
  }
  return values;
}

// PMI's variables do not name the job, but each rank has a socket of its own.
std::string pmi_socket() {
  const char* text = std::getenv("PMI_FD");
  const auto fd = static_cast<int>(parse_integer(text == nullptr ? "" : text).value_or(-1));
  struct stat status{};
  const bool is_open = ::fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode);
  return is_open ? cat("socket ", status.st_ino) : "";
}

std::string identity(RankSource source) {
  switch (source) {
    case RankSource::hvdrun:
      return values_of({"HVDRUN_WORKER"});
    case RankSource::torch:
      return values_of({"MASTER_PORT", "MASTER_ADDR", "RANK", "TORCHELASTIC_RUN_ID",
                        "TORCHELASTIC_RESTART_COUNT"});
    case RankSource::pmi:
      return pmi_socket();
    case RankSource::pmix:
      return values_of({"PMIX_NAMESPACE", "PMIX_RANK"});
    case RankSource::slurm:
      return values_of({"SLURM_STEP_ID", "SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_PROCID"});
  }
  return "";
}

}  // namespace

std::string rank_lock_name(RankSource source) {
  const std::string text = identity(source);
  // Other users can list these names, and a worker's token is not for them.
  return text.empty() ? "" : cat("hvdrun-rank-", ::geteuid(), '-', std::hash<std::string>{}(text));
}

std::optional<pid_t> rank_lock_holder(const std::string& name) {
  const Fd socket = name.empty() ? Fd() : connect_locally(name);
  if (!socket || peer_user(socket.get()) != ::geteuid()) return std::nullopt;
  return peer_process(socket.get());
}

bool is_rank_taken() {
  using enum RankSource;
  return std::ranges::any_of(std::array{hvdrun, torch, pmi, pmix, slurm}, [](RankSource source) {
    return rank_lock_holder(rank_lock_name(source)).has_value();
  });
}

}  // namespace hvd
