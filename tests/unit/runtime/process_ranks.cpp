#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "tests/unit/runtime/ranks.h"

namespace hvd::testing {

const bool kRanksAreThreads = false;

std::vector<std::string> start_and_await(int size, const std::function<void(int rank)>& body) {
  std::vector<pid_t> children(size);
  for (int rank = 0; rank < size; ++rank) {
    children[rank] = ::fork();
    if (children[rank] < 0) fail_errno("cannot start a rank");
    if (children[rank] > 0) continue;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::alarm(3 * kTimeout.count());
    body(rank);
    ::_exit(0);
  }
  std::vector<std::string> ends(size);
  for (int rank = 0; rank < size; ++rank) {
    int status = 0;
    if (::waitpid(children[rank], &status, 0) < 0) fail_errno("cannot wait for a rank");
    if (WIFSIGNALED(status)) {
      ends[rank] = cat("ended by signal ", WTERMSIG(status));
    } else if (status != 0) {
      ends[rank] = cat("exited with status ", WEXITSTATUS(status));
    }
  }
  return ends;
}

}  // namespace hvd::testing
