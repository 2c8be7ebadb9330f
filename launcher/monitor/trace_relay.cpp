#include "launcher/monitor/trace_relay.h"

#include <algorithm>

#include "common/text.h"
#include "config/text/values.h"
#include "proto/flight_recorder.h"

namespace hvd {
namespace {

constexpr std::chrono::seconds kReplyTimeout{1};
constexpr int64_t kBusyNanoseconds = 3'000'000'000;
constexpr size_t kAnswerBytes = size_t{4} << 20;
constexpr size_t kMinReplyBytes = size_t{4} << 10;
constexpr size_t kMaxReplyBytes = size_t{1} << 20;
// Long traces of many ranks are sampled less often, so that their stacks fit in the file.
constexpr double kSamplesInAll = 100'000;
constexpr double kMinSamplingPeriod = 0.01;
constexpr double kMaxSamplingPeriod = 1;

}  // namespace

TraceRelay::TraceRelay(EventLoop& loop, HostPool& pool, std::function<int(int)> rank_of)
    : pool_(pool), rank_of_(std::move(rank_of)), deadline_(loop) {}

void TraceRelay::request(const Request& request, const std::vector<Worker>& workers,
                         Answer answer) {
  const int64_t now = flight_recorder::precise_now();
  if (answer_ || (request.id != id_ && now < busy_until_))
    reject("another hvdrun trace is recording this job");
  if (std::exchange(id_, request.id) != request.id) {
    ++round_;
    asked_at_.clear();
    text_.clear();
  }
  busy_until_ = request.stop ? now : now + kBusyNanoseconds;
  answer_ = std::move(answer);
  std::map<int, pb::Command> commands;
  for (const Worker& worker : workers) {
    commands[worker.host].mutable_trace_request()->add_workers(worker.id);
  }
  const double period = request.seconds * static_cast<double>(workers.size()) / kSamplesInAll;
  for (auto& [host, command] : commands) {
    if (!pool_.connected(host) || asked_at_.contains(host)) continue;
    pb::TraceRequest& part = *command.mutable_trace_request();
    part.set_id(id_);
    part.set_round(round_);
    part.set_sampling_period(std::clamp(period, kMinSamplingPeriod, kMaxSamplingPeriod));
    part.set_max_bytes(std::clamp(kAnswerBytes / commands.size(), kMinReplyBytes, kMaxReplyBytes));
    part.set_stop(request.stop);
    asked_at_[host] = flight_recorder::precise_now();
    pool_.send(host, command);
  }
  deadline_.start(asked_at_.empty() ? std::chrono::seconds(0) : kReplyTimeout,
                  [this] { this->answer(); });
}

// A reply that comes late goes with the next answer.
void TraceRelay::on_reply(int host, const pb::TraceReply& reply) {
  const int64_t now = flight_recorder::precise_now();
  if (reply.round() != round_ || !asked_at_.contains(host)) return;
  text_ += cat("host\t", pool_.address(host).name, '\t', asked_at_.extract(host).mapped(), '\t',
               reply.clock(), '\t', now, '\t', reply.is_over() ? 1 : 0, '\n');
  for (const pb::TraceReply::Records& records : reply.records()) {
    text_ += cat("rank\t", rank_of_(records.worker()), '\t', records.worker(), '\n');
    text_ += records.lines();
  }
  if (asked_at_.empty()) answer();
}

void TraceRelay::host_lost(int host) {
  if (asked_at_.erase(host) > 0 && asked_at_.empty()) answer();
}

void TraceRelay::answer() {
  if (!answer_) return;
  deadline_.cancel();
  for (const auto& [host, time] : asked_at_) {
    text_ += cat("silent\t", pool_.address(host).name, '\n');
  }
  std::erase(text_, '\0');  // That would end the answer.
  std::exchange(answer_, nullptr)(std::exchange(text_, ""));
}

}  // namespace hvd
