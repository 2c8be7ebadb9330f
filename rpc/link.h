// The link between a launcher and an agent, at each end. Handlers run on the event loop.
//
// At first a link is lost when its connection closes, or when its heartbeats stop for the timeout.
// A resumable link is then only interrupted, and its owner finds it a new connection. Each end
// keeps its numbered messages until the other has acknowledged them, sends them again on the new
// connection, and drops the numbers that it has had. So nothing is lost, repeated or reordered.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "rpc/connection.h"
#include "rpc/heartbeat.h"

namespace hvd {

enum class Interruption { closed, silent };

// The share of the timeout after which silence interrupts a link. The rest is for reconnecting.
inline constexpr double kSilentShare = 0.5;

// The launcher's end. Its handlers may destroy it.
class AgentLink {
 public:
  struct Handlers {
    std::function<void(const pb::Event&)> on_event;
    // This answers one call of read_output().
    std::function<void(const pb::Output&)> on_output;
    // This runs when the queue of commands has become empty.
    Callback on_sent;
    std::function<void(const std::string& why)> on_lost;
    // This runs when the agent falls silent, and whenever a connection closes.
    std::function<void(Interruption)> on_interrupted;
    // This runs when the agent is heard again, and must not destroy the link.
    Callback on_restored;
  };

  // Without a socket, the link is resumable and interrupted.
  AgentLink(EventLoop& loop, Fd socket, double timeout_seconds, Handlers handlers);

  // The link may pass to another owner, also from within a handler.
  void set_handlers(Handlers handlers) { handlers_ = std::move(handlers); }
  // The agent must make its end resumable on the next command.
  void make_resumable() { is_resumable_ = true; }
  [[nodiscard]] bool is_resumable() const { return is_resumable_; }
  [[nodiscard]] bool is_interrupted() const { return is_interrupted_; }
  [[nodiscard]] bool is_silent() const { return heartbeat_.silence() >= timeout_ * kSilentShare; }
  // Replaces the connection.
  void connect(Fd socket);
  // Tells the agent that the link ends for good. `done` replaces all handlers, and runs when the
  // agent has closed the connection.
  void hang_up(Callback done);

  // The agent gets one command, with the fields of both.
  void send(const pb::Command& command, const SharedCommand& shared = nullptr);
  // As in AgentConnection.
  void flush();
  [[nodiscard]] bool is_acknowledged() const { return unacknowledged_.empty(); }
  // A call while another is still unanswered does nothing.
  void read_output();
  // Lets the agent forget the output up to that number.
  void confirm_output(uint64_t number);

 private:
  void write(SerialisedCommand command, uint64_t number = 0);
  void start_heartbeat();
  void on_tick();
  void on_event(const pb::Event& event);
  void on_output(const pb::Output& output);
  void on_closed();

  EventLoop& loop_;
  double timeout_;
  Handlers handlers_;
  Callback on_hung_up_;
  Heartbeat heartbeat_;
  std::optional<AgentConnection> connection_;
  std::deque<std::pair<uint64_t, SerialisedCommand>> unacknowledged_;  // With their numbers.
  uint64_t commands_sent_ = 0;
  uint64_t events_received_ = 0;
  uint64_t outputs_received_ = 0;
  uint64_t outputs_stored_ = 0;
  bool wants_output_ = false;
  bool is_resumable_ = false;
  bool is_interrupted_ = false;
};

// The agent's end.
class LauncherLink {
 public:
  struct Handlers {
    std::function<void(const pb::Command&)> on_command;
    // This runs when the queue of output has become empty.
    Callback on_output_sent;
    // A resumable link is lost only when the launcher hangs up. The rest serve only such a link.
    Callback on_lost;
    std::function<void(Interruption)> on_interrupted;
    Callback on_restored;
    std::function<void(const pb::Output&)> on_output_stored;
  };

  LauncherLink(EventLoop& loop, Fd socket, Handlers handlers);

  void set_timeout(double seconds);
  void make_resumable() { is_resumable_ = true; }
  [[nodiscard]] bool is_resumable() const { return is_resumable_; }
  // The seconds since the launcher was last heard.
  [[nodiscard]] double silence() const { return heartbeat_.silence(); }
  // Replaces the connection.
  void connect(Fd socket);
  // Closes the connection, and counts from 1 again for another launcher. Returns the output that
  // the last one has not stored.
  std::deque<pb::Output> reset();
  // Ends the link for good. No handler runs afterwards.
  void close();

  void send(pb::Event event);
  void send(pb::Output output);
  // Acknowledges the commands so far, without waiting for the next heartbeat.
  void acknowledge() { write({}); }
  // Returns how many output messages wait on the connection.
  [[nodiscard]] size_t output_backlog() const;

 private:
  void write(pb::Event event);
  void on_tick(double timeout);
  void on_command(const pb::Command& command);
  void on_closed();
  void lose();

  EventLoop& loop_;
  Handlers handlers_;
  Heartbeat heartbeat_;
  std::optional<LauncherConnection> connection_;
  std::deque<pb::Event> unacknowledged_;
  std::deque<pb::Output> unstored_;
  uint64_t events_sent_ = 0;
  uint64_t outputs_sent_ = 0;
  uint64_t commands_received_ = 0;
  bool is_resumable_ = false;
  bool is_interrupted_ = false;
};

}  // namespace hvd
