// Collects the agents' samples of their workers, for `hvdrun status`, for the JobMonitor and when a
// job stalls.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "launcher/history/job_recorder.h"
#include "launcher/hosts/host_pool.h"
#include "launcher/monitor/diagnosis.h"
#include "launcher/monitor/status_view.h"

namespace hvd {

class StatusCollector {
 public:
  using Samples = std::vector<RankSamples>;
  // The callback gets no view if the workers ended first.
  using StatusCallback = std::function<void(const std::optional<LiveView>&)>;

  StatusCollector(EventLoop& loop, HostPool& pool, const Placement& placement,
                  JobRecorder& recorder);

  // Answers after about a second, which it takes to measure rates.
  void request_status(StatusCallback callback);
  // Answers with the text of `hvdrun stacks`, or with none if the workers end first.
  using TextCallback = std::function<void(const std::optional<std::string>&)>;
  // `workers` are the ids of the `ranks`.
  void request_stacks(const std::vector<int>& ranks, const std::vector<int>& workers, bool as_json,
                      TextCallback callback);
  // Takes samples that the workers do not notice. The latest of `last` become the earlier ones.
  void poll(Samples last, std::function<void(Samples)> done);
  // Has the workers profile themselves for a minute. Those of torch.distributed always do.
  void start_profiling() {
    collect(Samples(placement_.size()), {}, [](const Samples&) {});
  }
  // Takes samples with the main stacks of those workers, or with none given, of all.
  void poll_stacks(const std::vector<int>& workers, std::function<void(Samples)> done);
  [[nodiscard]] LiveView view_of(const Samples& samples, bool with_report) const;
  [[nodiscard]] const Placement& placement() const { return placement_; }
  // A worker says that something has waited too long. Each stall is reported once. If it still
  // lasts, `on_report` gets its report.
  void stalled(std::function<void(const std::string&)> on_report = nullptr);
  [[nodiscard]] bool is_reporting() const { return reporting_; }

  // Extends the deadline after any event from the host, because its reply may be next in line.
  void on_host_event(int host);
  void on_samples(int host, const pb::SampleReply& reply);
  void host_lost(int host);
  // Answers the requests that are still pending.
  void close();

 private:
  using Clock = std::chrono::steady_clock;
  struct Round {
    explicit Round(EventLoop& loop) : deadline(loop) {}

    Timer deadline;
    Samples samples;
    std::set<int> awaited;
    std::function<void(Samples)> done;
  };

  // Asks every host for samples. The latest ones in `samples` become the earlier ones.
  void collect(Samples samples, pb::SampleRequest request, std::function<void(Samples)> done);
  // A shorter wait than `min_seconds` is not the stall that is looked for.
  void look_at_stall(double min_seconds, bool may_look_again);
  void stop_awaiting(uint64_t number, int host);
  void end_round(uint64_t number);
  [[nodiscard]] bool is_reported(const Samples& samples, Clock::time_point start) const;
  void reply_to_all(const std::optional<LiveView>& view);

  EventLoop& loop_;
  HostPool& pool_;
  const Placement& placement_;
  JobRecorder& recorder_;
  std::map<uint64_t, Round> rounds_;
  // By host: the poll that it has yet to answer. No others queue up for a host that is cut off.
  std::map<int, uint64_t> unanswered_polls_;
  std::vector<StatusCallback> callbacks_;
  std::list<TextCallback> stack_callbacks_;
  std::function<void(const std::string&)> on_report_;
  Timer interval_;
  Timer second_look_;
  std::optional<Clock::time_point> last_report_;  // When the last report was sampled.
  bool reporting_ = false;
};

}  // namespace hvd
