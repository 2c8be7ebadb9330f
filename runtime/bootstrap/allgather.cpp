#include "runtime/bootstrap/allgather.h"

#include <algorithm>
#include <map>

#include "common/address.h"
#include "common/random.h"
#include "common/strings.h"
#include "common/wire.h"
#include "runtime/base/log.h"
#include "runtime/base/settings.h"

namespace hvd {
namespace {

// As hvdrun assigns them.
void derive_local_ranks(frames::Assignment& assignment) {
  std::vector<int> ranks_on(assignment.host_names.size());
  const int mine = assignment.host_of_rank[assignment.rank];
  for (size_t rank = 0; rank < assignment.host_of_rank.size(); ++rank) {
    if (static_cast<int>(rank) == assignment.rank) assignment.local_rank = ranks_on[mine];
    ++ranks_on[assignment.host_of_rank[rank]];
  }
  assignment.local_size = ranks_on[mine];
  const auto has_my_twin = [&](int count) { return count > assignment.local_rank; };
  assignment.cross_rank = std::count_if(ranks_on.begin(), ranks_on.begin() + mine, has_my_twin);
  assignment.cross_size = std::ranges::count_if(ranks_on, has_my_twin);
}

class CourierRendezvous final : public Rendezvous {
 public:
  CourierRendezvous(Courier courier, Duration patience)
      : courier_(std::move(courier)), patience_(patience) {
    if (courier_.rank < 0 || courier_.rank >= courier_.size) {
      fail(ErrorKind::invalid_argument, "there is no rank ", courier_.rank, " in a job of ",
           courier_.size);
    }
  }

  frames::Assignment join(const Checkpoint& checkpoint) override {
    std::string mine;
    WireWriter(mine)
        .number(frames::kVersion)
        .bytes(host_name())
        .bytes(courier_.rank == 0 ? random_bytes(frames::kSecretBytes) : "");

    frames::Assignment assignment{.rank = courier_.rank};
    std::map<std::string, int, std::less<>> hosts;
    for (const std::string& theirs : exchange(mine, checkpoint)) {
      WireReader in(theirs);
      if (in.number() != frames::kVersion) {
        fail(ErrorKind::system, "rank ", assignment.host_of_rank.size(),
             " has another version of hvdrun than rank ", courier_.rank,
             ". Install the same one on all hosts");
      }
      const auto [host, is_new] = hosts.emplace(in.bytes(), hosts.size());
      if (is_new) assignment.host_names.push_back(host->first);
      assignment.host_of_rank.push_back(host->second);
      assignment.secret += in.bytes();
    }
    if (std::ssize(assignment.host_of_rank) != courier_.size) {
      fail(ErrorKind::system, "the rendezvous reached ", assignment.host_of_rank.size(),
           " ranks instead of ", courier_.size);
    }
    derive_local_ranks(assignment);
    if (std::string name = environment_text("HOROVOD_GLOO_IFACE"); !name.empty()) {
      assignment.interfaces.push_back(std::move(name));
    }
    return assignment;
  }

  std::vector<std::string> exchange(const std::string& mine,
                                    const Checkpoint& checkpoint) override {
    // Nobody here would tell us of a rank that exited without calling init.
    const Time start = Clock::now();
    Duration warn_after = std::chrono::seconds(30);
    return courier_.exchange(mine, [&] {
      checkpoint();
      const Duration waited = Clock::now() - start;
      if (waited < std::min(patience_, warn_after)) return;
      const std::string text =
          cat("rank ", courier_.rank, " has waited ", whole_seconds(waited), " s for all ",
              courier_.size, " ranks (as counted by ", courier_.origin, ") to call init()");
      if (waited >= patience_) fail(ErrorKind::aborted, text, ", which is HOROVOD_START_TIMEOUT");
      log(LogLevel::warning, text);
      warn_after *= 4;
    });
  }

 private:
  Courier courier_;
  Duration patience_;
};

}  // namespace

std::unique_ptr<Rendezvous> courier_rendezvous(Courier courier, Duration patience) {
  return std::make_unique<CourierRendezvous>(std::move(courier), patience);
}

int required_number(const char* variable) {
  const std::string text = environment_text(variable);
  const int64_t value = parse_integer(text).value_or(-1);
  if (value < 0 || value > INT32_MAX) {
    fail(ErrorKind::invalid_argument, "the launcher's variable ", variable,
         " should be a number, not '", text, "'");
  }
  return static_cast<int>(value);
}

}  // namespace hvd
