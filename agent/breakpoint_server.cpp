#include "agent/breakpoint_server.h"

#include <algorithm>

#include "common/io.h"
#include "common/sender.h"
#include "common/strings.h"
#include "proto/debugging.h"
#include "proto/flight_recorder.h"

namespace hvd {
namespace {

using debugging::Message;

constexpr size_t kMaxMessageBytes = size_t{256} << 10;
constexpr size_t kMaxKeptBytes = size_t{16} << 10;
// The signal that tells a worker to end must reach it before it can run past its breakpoint.
constexpr std::chrono::seconds kReleaseDelay{1};

}  // namespace

BreakpointServer::BreakpointServer(EventLoop& loop, std::string name, Handlers handlers)
    : loop_(loop),
      name_(std::move(name)),
      handlers_(std::move(handlers)),
      hold_file_(private_memory_file("hvdrun-hold")),
      listener_(loop, name_ + debugging::kDebuggerSuffix, "debuggers",
                std::bind_front(&BreakpointServer::accept, this)),
      release_timer_(loop),
      hand_over_timer_(loop) {}

Environment BreakpointServer::register_worker(int worker) {
  workers_.insert(worker);
  return {{debugging::kSocketsVariable, cat(name_, ' ', worker)},
          {debugging::kHoldVariable, path_for_others(hold_file_.get())}};
}

void BreakpointServer::hold_timeouts(bool is_held) {
  is_held_by_launcher_ = is_held;
  update_hold();
}

void BreakpointServer::feed(const pb::DebuggerInput& input) {
  const auto found = stops_.find(input.stop());
  if (found == stops_.end() || found->second.state.state() != pb::Breakpoint::READING) return;
  Stop& stop = found->second;
  stop.state.set_state(pb::Breakpoint::WRITING);
  stop.state.clear_text();
  send_all(stop.socket, input.line().empty() ? debugging::kEndOfInput : input.line(), [] {});
}

void BreakpointServer::release(int worker) {
  if (!released_.insert(worker).second || stops_.empty()) return;
  release_timer_.start(kReleaseDelay, [this] {
    for (auto next = stops_.begin(); next != stops_.end();) {
      const auto& [number, stop] = *next++;
      if (stop.is_open && released_.contains(stop.state.worker())) close(number);
    }
  });
}

// The agent's state has to be the new launcher's first event.
void BreakpointServer::hand_over() {
  hold_timeouts(false);
  hand_over_timer_.start(std::chrono::seconds(0), [this] {
    for (const auto& [number, stop] : stops_) {
      if (stop.is_open) report(stop.state);
    }
  });
}

void BreakpointServer::accept(Fd socket) {
  Stop& stop = stops_[++last_number_];
  stop.state.set_stop(last_number_);
  stop.state.set_pid(peer_process(socket.get()).value_or(0));
  stop.socket = Watched(loop_, std::move(socket));
  read(last_number_);
}

void BreakpointServer::read(uint64_t number) {
  Stop& stop = stops_.at(number);
  const std::optional<std::string> bytes = read_some(stop.socket.get());
  stop.unread += bytes.value_or("");
  for (size_t end = 0; (end = stop.unread.find('\0')) != std::string::npos;) {
    if (end == 0 || !handle(stop, std::string_view(stop.unread).substr(0, end))) {
      return close(number);
    }
    stop.unread.erase(0, end + 1);
  }
  if (bytes == "" || stop.unread.size() > kMaxMessageBytes) return close(number);
  stop.socket.when_readable([this, number] { read(number); });
}

bool BreakpointServer::handle(Stop& stop, std::string_view message) {
  const auto kind = static_cast<Message>(message[0]);
  const std::string text(message.substr(1));
  if (stop.is_open == (kind == Message::stopped)) return false;
  if (kind == Message::stopped) {
    const size_t blank = text.find(' ');
    const auto worker = static_cast<int>(parse_integer(text.substr(0, blank)).value_or(-1));
    if (!workers_.contains(worker)) return false;
    write_all(stop.socket.get(), "\n");
    if (released_.contains(worker)) return false;
    stop.is_open = true;
    stop.state.set_worker(worker);
    stop.state.set_place(text.substr(blank + 1));
    update_hold();
  } else if (kind == Message::reads) {
    stop.state.set_state(pb::Breakpoint::READING);
    stop.state.set_prompt(text);
  } else if (kind != Message::wrote) {
    if (kind == Message::stepping) stop.state.set_state(pb::Breakpoint::STEPPING);
    return false;
  }
  pb::Breakpoint news = stop.state;
  news.set_text(kind == Message::wrote ? text : "");
  std::string& kept = stop.state.mutable_text()->append(news.text());
  kept.erase(0, kept.size() - std::min(kept.size(), kMaxKeptBytes));
  report(news);
  return true;
}

void BreakpointServer::close(uint64_t number) {
  Stop stop = std::move(stops_.extract(number).mapped());
  if (!stop.is_open) return;
  if (stop.state.state() != pb::Breakpoint::STEPPING)
    stop.state.set_state(pb::Breakpoint::CONTINUED);
  stop.state.clear_text();
  report(stop.state);
  update_hold();
}

void BreakpointServer::report(const pb::Breakpoint& state) const {
  pb::Event event;
  *event.mutable_breakpoint() = state;
  handlers_.report(std::move(event));
}

void BreakpointServer::update_hold() {
  const bool is_held = is_held_by_launcher_ || std::ranges::any_of(stops_, [](const auto& entry) {
                         return entry.second.is_open;
                       });
  if (std::exchange(is_held_, is_held) == is_held) return;
  const int64_t time = is_held ? debugging::kHeld : flight_recorder::precise_now();
  // Without memory for the file, the runtime's time-outs simply go on.
  std::ignore = ::pwrite(hold_file_.get(), &time, sizeof time, 0);
  handlers_.on_hold(is_held);
}

}  // namespace hvd
