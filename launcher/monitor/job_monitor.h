// Polls a job's workers for its whole life, and keeps its goodput, its stragglers and its series.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launcher/history/series.h"
#include "launcher/monitor/goodput.h"
#include "launcher/monitor/status_collector.h"
#include "launcher/monitor/stragglers.h"

namespace hvd {

class JobMonitor {
 public:
  struct Generation {
    StatusCollector* collector = nullptr;
    std::vector<int> workers;  // By rank.
    std::function<void(const Stragglers&)> on_stragglers;
  };

  // `series` is what an earlier launcher has stored. A `straggler_time` of 0 is never.
  JobMonitor(EventLoop& loop, JobRecorder& recorder, double straggler_time,
             std::string_view series);

  // The collector must live until unwatch().
  void watch(Generation generation);
  void unwatch();

  // These are as in GoodputAccount, at the present time.
  void interrupt(bool discards_work);
  void restart(const std::string& kind, const std::string& cause);
  void finish(const std::optional<std::string>& failure);
  // A rank's last progress comes with its exit.
  void note_progress(const pb::Progress& progress);
  // Brings the record's goodput up to the present.
  void update();

  // As of the last poll. There is none while no workers run.
  [[nodiscard]] const std::optional<LiveView>& latest() const { return latest_; }
  // Adds to a view what only polls can tell.
  void complete(LiveView& view) const;
  [[nodiscard]] const Series& series() const { return series_; }

 private:
  using Samples = StatusCollector::Samples;

  using OnSamples = std::function<void(const Samples&)>;

  [[nodiscard]] double period() const;
  // A round may end after its generation is no longer watched, and then nothing is called.
  OnSamples while_watching(OnSamples callback);
  void tick();
  void on_samples(const Samples& samples);
  void note_phases(const Samples& samples);
  void measure(const Samples& samples, double now);
  void look_for_stall(const Samples& samples, double now);
  void explain_stall();
  void look_for_stragglers(const Samples& samples, double now);
  void name_stragglers(const Stragglers& found);
  void stage_series();

  JobRecorder& recorder_;
  double slice_seconds_;
  GoodputAccount account_;
  Series series_;
  double next_series_save_ = 0;
  Timer timer_;
  int ended_watches_ = 0;

  // The rest is of the generation that is watched.
  Generation generation_;
  bool is_polling_ = false;
  Samples samples_;
  double polled_at_ = 0;
  std::optional<LiveView> latest_;
  std::optional<double> step_seconds_;  // The usual time of a step.
  double stall_explained_at_ = 0;       // The duration that the stall had then.
  double stall_ended_at_ = 0;
  StragglerDetector detector_;
  std::optional<Stragglers> stragglers_;
  std::vector<int> named_;  // The stragglers that the user was last told of.
  Samples slice_;           // Its `earlier` ones are from the start of the slice.
  double slice_began_ = 0;
};

}  // namespace hvd
