#include "launcher/job/breakpoints.h"

#include <algorithm>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

using pb::Breakpoint;

// A step that takes longer may be a collective, which needs a rank that waits for its turn.
constexpr std::chrono::seconds kStepTimeout{2};
constexpr std::chrono::milliseconds kPromptPeriod{20};
constexpr size_t kMaxTranscriptBytes = size_t{2} << 20;
constexpr size_t kMaxWaitingBytes = size_t{64} << 10;

// Positions begin at the time, so that one from an earlier attempt or launcher is never valid.
uint64_t first_position() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

Breakpoints::Breakpoints(EventLoop& loop, HostPool& pool, std::string attach, Handlers handlers)
    : pool_(pool),
      attach_(std::move(attach)),
      handlers_(std::move(handlers)),
      begin_(first_position()),
      turn_begin_(begin_),
      step_timer_(loop),
      prompt_timer_(loop) {}

void Breakpoints::on_event(int host, const Breakpoint& event, bool is_remote) {
  auto found = std::ranges::find_if(stops_, [&](const Stop& each) {
    return each.host == host && each.state.stop() == event.stop();
  });
  // A step ends in a new stop of the same process.
  if (found == stops_.end()) {
    found = std::ranges::find_if(stops_, [&](const Stop& each) {
      return each.host == host && each.state.state() == Breakpoint::STEPPING &&
             each.state.pid() == event.pid();
    });
  }
  const bool is_over = event.state() >= Breakpoint::STEPPING;
  if (found == stops_.end() && is_over) return;
  Stop& stop = found != stops_.end() ? *found : stops_.emplace_back(Stop{.host = host});
  std::string text = stop.state.text() + event.text();
  if (&stop != turn_) text.erase(0, text.size() - std::min(text.size(), kMaxWaitingBytes));
  stop.state = event;
  stop.state.set_text(std::move(text));
  if (!is_held_) begin_hold(stop, is_remote);
  if (!is_over) return update();
  if (event.state() == Breakpoint::CONTINUED) {
    return remove([&](const Stop& each) { return &each == &stop; });
  }
  step_timer_.start(kStepTimeout, [this] {
    remove([](const Stop& each) { return each.state.state() == Breakpoint::STEPPING; });
  });
}

void Breakpoints::forget(int host) {
  remove([host](const Stop& stop) { return stop.host == host; });
}

Prompt::View Breakpoints::view(uint64_t position) const {
  if (position < begin_ || position > end()) position = std::max(turn_begin_, begin_);
  return {end(), is_reading_, transcript_.substr(position - begin_)};
}

std::optional<uint64_t> Breakpoints::type(uint64_t position, const std::string& line) {
  if (!is_reading_ || position != end()) return std::nullopt;
  is_reading_ = false;
  turn_->state.set_state(Breakpoint::WRITING);
  pb::Command command;
  command.mutable_debugger_input()->set_stop(turn_->state.stop());
  command.mutable_debugger_input()->set_line(line);
  pool_.send(turn_->host, command);
  append(line);
  return end();
}

std::string Breakpoints::describe(const Stop& stop) const {
  return cat("rank ", handlers_.rank_of(stop.state.worker()), " on ", pool_.address(stop.host).name,
             " has stopped at ", stop.state.place());
}

std::string Breakpoints::how_to_attach() const {
  return attach_.empty() ? "the debugger quits" : cat("the job waits for ", attach_);
}

void Breakpoints::begin_hold(Stop& stop, bool is_remote) {
  is_held_ = stop.is_announced = true;
  handlers_.on_hold(true);
  prompt_.reset();
  if (handlers_.has_input() || attach_.empty()) {
    prompt_.emplace(Prompt::Source{.view = std::bind_front(&Breakpoints::view, this),
                                   .type = std::bind_front(&Breakpoints::type, this)});
    prompt_timer_.start(kPromptPeriod, [this] { poll_prompt(); });
  }
  const std::string remedy = is_remote ? "; its prompt is on that node"
                             : prompt_ ? ""
                                       : "; its debugger has no input here, so " + how_to_attach();
  handlers_.announce(cat(describe(stop), ", and time-outs are held", remedy));
}

void Breakpoints::remove(const std::function<bool(const Stop&)>& is_over) {
  if (turn_ != nullptr && is_over(*turn_)) {
    turn_ = nullptr;
    is_reading_ = false;
    if (!transcript_.ends_with('\n')) append("\n");
    turn_begin_ = end();
  }
  stops_.remove_if(is_over);
  update();
  if (!stops_.empty() || !std::exchange(is_held_, false)) return;
  handlers_.on_hold(false);
  if (prompt_) prompt_->poll();
  prompt_timer_.cancel();
}

void Breakpoints::update() {
  if (turn_ == nullptr) {
    const auto next = std::ranges::find(stops_, Breakpoint::READING,
                                        [](const Stop& stop) { return stop.state.state(); });
    if (next == stops_.end()) return;
    turn_ = &*next;
    const int64_t others = std::ssize(stops_) - 1;
    if (!turn_->is_announced) {
      append(cat("hvdrun: ", describe(*turn_),
                 others > 0 ? cat(", with ", others, " more to come") : "", '\n'));
    }
  }
  append(std::exchange(*turn_->state.mutable_text(), ""));
  if (turn_->state.state() != Breakpoint::READING || std::exchange(is_reading_, true)) return;
  append(cat("[rank ", handlers_.rank_of(turn_->state.worker()), "] ", turn_->state.prompt()));
}

void Breakpoints::append(const std::string& text) {
  transcript_ += text;
  const size_t excess = transcript_.size() - std::min(transcript_.size(), kMaxTranscriptBytes);
  transcript_.erase(0, excess);
  begin_ += excess;
}

void Breakpoints::poll_prompt() {
  if (!prompt_) return;
  prompt_timer_.start(kPromptPeriod, [this] { poll_prompt(); });
  const bool had_input = !prompt_->has_input_ended();
  prompt_->poll();
  if (!prompt_->has_input_ended()) return;
  if (had_input) handlers_.announce("the debugger's input has ended, so " + how_to_attach());
  if (attach_.empty()) type(end(), "");
}

}  // namespace hvd
