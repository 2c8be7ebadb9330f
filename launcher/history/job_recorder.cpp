#include "launcher/history/job_recorder.h"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "common/address.h"
#include "common/error.h"
#include "common/strings.h"
#include "launcher/history/store.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

using std::chrono::seconds;

constexpr size_t kMaxEvents = 500;
constexpr double kRanksPerDelaySecond = 4096;
// A detached job's output is nowhere else, so more of it is kept, and it is waited for longer.
constexpr size_t kAttachedSegmentBytes = size_t{4} << 20;
constexpr size_t kDetachedSegmentBytes = size_t{64} << 20;
constexpr seconds kAttachedTimeout{2};
constexpr seconds kDetachedTimeout{60};

std::string final_state(const Outcome& outcome) {
  if (outcome.status == 0) return "succeeded";
  return outcome.interrupted && !outcome.rank ? "stopped" : "failed";
}

}  // namespace

JobRecord new_record(const JobSpec& spec, bool detached) {
  return {.id = new_job_id(),
          .name = spec.name,
          .state = "starting",
          .command = spec.command,
          .workdir = spec.workdir,
          .detached = detached,
          .orphan_timeout = spec.orphan_timeout_if(detached),
          .started = wall_time(),
          .goodput = Goodput()};
}

JobRecorder::JobRecorder(EventLoop& loop, JobRecord record, const std::string& folder,
                         const Callback& on_superseded)
    : record_(std::move(record)),
      history_(loop,
               {.id = record_.id,
                .epoch = record_.epoch,
                .folder = folder,
                .segment_bytes = record_.detached ? kDetachedSegmentBytes : kAttachedSegmentBytes,
                .policy = record_.detached ? LineWriter::SlowDisk::backpressure
                                           : LineWriter::SlowDisk::drop_lines},
               std::bind_front(&JobRecorder::note_problem, this), on_superseded),
      timer_(loop) {
  record_.host = host_name();
  record_.pid = ::getpid();
  save();
}

void JobRecorder::note_problem(const std::string& problem) {
  if (std::exchange(had_problem_, true)) return;
  // An attached job has not asked for a record, and loses nothing without one.
  if (!record_.detached) return log_progress("the job's record: " + problem);
  const std::string text = problem + "; the job goes on, but output may be missing";
  log_warning(text);
  note("warning", text);
}

void JobRecorder::require_record() {
  const std::string why = history_.await_record(kDetachedTimeout);
  record_required_ = why.empty();
  if (record_required_) return;
  fail(ErrorKind::system, "a detached job needs a record: ", why,
       "; set HVDRUN_STATE_DIR to a directory that you can write to");
}

void JobRecorder::note(const std::string& kind, const std::string& text) {
  auto& events = record_.events;
  if (events.size() == kMaxEvents) events.erase(events.begin() + 1);
  events.push_back({wall_time(), kind, text});
  schedule_save();
  if (listener_) listener_(events.back());
}

void JobRecorder::announce(const std::string& kind, const std::string& text) {
  log_notice(text);
  note(kind, text);
}

void JobRecorder::set_goodput(const Goodput& goodput, const std::vector<Incident>& incidents) {
  if (incidents.size() != record_.incidents.size()) schedule_save();
  record_.goodput = goodput;
  record_.incidents = incidents;
}

void JobRecorder::waiting(const std::string& why) {
  record_.state = "waiting";
  announce("waiting", why);
  save();
}

void JobRecorder::starting() {
  record_.state = "starting";
  save();
}

void JobRecorder::started(const Placement& placement) {
  set_ranks(placement);
  record_.state = "running";
  note("started", cat(counted(placement.size(), "rank"), " on ",
                      counted(placement.slots[0].cross_size, "host")));
  save();
}

void JobRecorder::taken_over(const Placement& placement, const std::string& former_host) {
  set_ranks(placement);
  if (record_.state != "stopping") record_.state = "running";
  const std::string text =
      cat("a new launcher on ", record_.host, " has taken over from the one on ", former_host);
  announce("taken over", text);
  save();
}

void JobRecorder::set_ranks(const Placement& placement) {
  record_.size = placement.size();
  record_.ranks.clear();
  for (const RankSlot& slot : placement.slots) {
    record_.ranks.push_back({static_cast<int>(record_.ranks.size()),
                             placement.host_names[slot.host], slot.local_rank, "running"});
  }
  schedule_save();
}

void JobRecorder::exited(int rank, ExitStatus status) {
  record_.ranks.at(rank).state = "exited";
  record_.ranks.at(rank).exit = status;
  schedule_save();
}

void JobRecorder::lost(int rank) {
  if (!record_.ranks.at(rank).exit) record_.ranks.at(rank).state = "lost";
  schedule_save();
}

void JobRecorder::stopping(const std::string& why) {
  if (std::exchange(record_.state, "stopping") == "stopping") return;
  note("stopping", why);
  save();
}

void JobRecorder::restarting(const std::string& why) {
  record_.state = "starting";
  note("restarted", cat("attempt ", ++record_.attempt, ", because ", why));
  save();
}

void JobRecorder::finish(const Outcome& outcome) {
  for (const JobRecord::Rank& rank : record_.ranks) lost(rank.rank);
  record_.state = final_state(outcome);
  record_.status = outcome.status;
  record_.failed_rank = outcome.rank;
  record_.report = outcome.report;
  record_.ended = wall_time();
  note(record_.state, outcome.status == 0 ? "every rank exited with status 0" : outcome.report);
  // The last record tells readers that no more output will come.
  record_.output_error =
      history_.output().flush(record_.detached ? LineWriter::kStallTimeout : kAttachedTimeout);
  save();
  if (!record_required_) {
    history_.await_record(kAttachedTimeout);
    return;
  }
  // Nothing else says how a detached job has ended, so it waits for a full disk to have room.
  const auto deadline = std::chrono::steady_clock::now() + kDetachedTimeout;
  while (!history_.await_record(seconds(1)).empty() &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

void JobRecorder::save() {
  record_.updated = wall_time();
  history_.save(format_record(record_), record_.ended.has_value());
  save_scheduled_ = false;
  timer_.start(std::chrono::duration<double>(kHeartbeatSeconds), [this] { save(); });
}

// Saves are coalesced, so a thousand ranks that exit together cost one write. That write takes time
// for each rank, so the delay grows with the job.
void JobRecorder::schedule_save() {
  if (std::exchange(save_scheduled_, true)) return;
  const double delay = std::clamp(record_.size / kRanksPerDelaySecond, 1.0, kHeartbeatSeconds);
  timer_.start(std::chrono::duration<double>(delay), [this] { save(); });
}

}  // namespace hvd
