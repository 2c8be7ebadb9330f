// The part of Supervisor that serves breakpoints and traces.
#include "common/address.h"
#include "common/strings.h"
#include "config/text/values.h"
#include "launcher/history/control_socket.h"
#include "launcher/job/supervisor.h"

namespace hvd {

Breakpoints Supervisor::make_breakpoints() {
  const JobRecord& record = context_.recorder.record();
  return {context_.loop,
          pool_,
          cat("`hvdrun attach ", record.id, "` on ", host_name()),
          {.rank_of = std::bind_front(&WorkerGroup::label_of, &workers_),
           .has_input =
               [this, &record] {
                 return !record.detached && (context_.input.is_open() || Input::is_terminal());
               },
           .on_hold =
               [this](bool /*is_held*/) {
                 for (int host = 0; host < pool_.size(); ++host) send_hold(host);
                 clock_.update();
                 tick_soon();
               },
           .announce = std::bind_front(&JobRecorder::announce, &context_.recorder, "breakpoint")}};
}

void Supervisor::send_hold(int host) {
  pb::Command command;
  command.set_hold_timeouts(breakpoints_.is_held());
  if (workers_.is_open(host)) pool_.send(host, command);
}

// A user who has asked the job to stop should not have to wait for the network, and a job that is
// ending does not wait for a debugger.
bool Supervisor::should_pause_clock() const {
  return !is_interrupted_ && (pool_.is_cut_off() || (breakpoints_.is_held() && !ending_));
}

std::string Supervisor::answer_prompt(const std::string& question) {
  const size_t start = question.find(' ') + 1;
  const size_t end = question.find(' ', start);
  const uint64_t position = parse_integer(question.substr(start, end - start)).value_or(0);
  if (question.starts_with(request::kPromptInput)) {
    const std::string line = end == std::string::npos ? "" : question.substr(end + 1) + '\n';
    const std::optional<uint64_t> after_echo = breakpoints_.type(position, line);
    return after_echo ? cat(*after_echo) : "";
  }
  Prompt::View view = breakpoints_.view(position);
  std::erase(view.text, '\0');
  return cat(view.end, ' ', view.is_reading ? 1 : 0, '\n', view.text);
}

void Supervisor::request_trace(const std::string& question, TraceRelay::Answer answer) {
  const std::vector<std::string> words = split_words(question);
  if (words.size() < 4) reject("the launcher does not know this request");
  if (!collector_ || over()) reject("the job has no workers at the moment");
  std::vector<int> ranks = words.size() > 4 ? parse_ranks(words[4]) : std::vector<int>();
  std::vector<TraceRelay::Worker> traced;
  for (const int worker : workers_of(ranks)) traced.push_back({worker, workers_.host_of(worker)});
  traces_.request({.id = words[1], .seconds = parse_duration(words[2]), .stop = words[3] == "stop"},
                  traced, std::move(answer));
}

}  // namespace hvd
