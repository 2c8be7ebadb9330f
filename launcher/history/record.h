// What is remembered of a job. docs/reference/formats.md describes its stored form.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/process.h"
#include "config/job/typed_line.h"

namespace hvd {

inline constexpr int kRecordVersion = 1;
// A launcher saves its record this often, so that other machines can tell that it lives.
inline constexpr double kHeartbeatSeconds = 60;

// How a job's time divides, in seconds.
struct Goodput {
  double waiting = 0;  // For another job or for slots, which is no part of the total.
  double starting = 0;
  double training = 0;  // Only what no failure has discarded.
  double lost = 0;
  double recovering = 0;
  double stalled = 0;
  int failures = 0;

  [[nodiscard]] double total() const { return starting + training + lost + recovering + stalled; }
};

// Something that has cost a job time.
struct Incident {
  double time = 0;
  std::string kind;  // failure, resize, stall or straggler.
  std::string cause;
  std::string report;
  double duration = 0;
  bool ongoing = false;
  double cost = 0;
  double lost = 0;  // The part of the cost that is discarded training.
};

// States and kinds are text, so that a reader passes on those that a later hvdrun adds.
// Times are seconds since 1970.
struct JobRecord {
  struct Rank {
    int rank = 0;
    std::string host;
    int local_rank = 0;
    std::string state;  // running, exited or lost.
    std::optional<ExitStatus> exit;
  };
  struct Event {
    double time = 0;
    std::string kind;
    std::string text;
  };

  std::string id;
  std::string name;
  std::string state;  // waiting, starting, running or stopping; then succeeded, failed or stopped.
  std::vector<std::string> command;
  std::string workdir;
  std::string host;  // The launcher's host.
  int pid = 0;
  bool detached = false;
  int epoch = 1;  // Counts the job's launchers.
  double orphan_timeout = 0;
  int attempt = 1;
  int size = 0;
  double started = 0;
  double updated = 0;
  std::optional<double> ended;
  std::optional<int> status;
  std::optional<int> failed_rank;
  std::string report;
  std::string output_error;  // Why the end of the output is not kept.
  TypedLine typed;           // It has no words in older records, and in those of horovod.run.
  std::vector<Rank> ranks;
  std::vector<Event> events;
  std::optional<Goodput> goodput;  // Older records have none.
  std::vector<Incident> incidents;
  bool can_be_taken_over = false;  // A reader finds this out, for a job that is lost.
};

double wall_time();

std::string format_record(const JobRecord& record);

// The ranks are nearly all of a large job's record, and few readers need them.
enum class Ranks { skip, read };

// `source` names the text in errors.
JobRecord parse_record(const std::string& text, const std::string& source,
                       Ranks ranks = Ranks::read);

}  // namespace hvd
