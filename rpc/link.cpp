#include "rpc/link.h"

#include "common/text.h"

namespace hvd {

AgentLink::AgentLink(EventLoop& loop, Fd socket, double timeout_seconds, Handlers handlers)
    : loop_(loop), timeout_(timeout_seconds), handlers_(std::move(handlers)), heartbeat_(loop) {
  is_resumable_ = is_interrupted_ = !socket;
  if (socket) connect(std::move(socket));
  start_heartbeat();
}

void AgentLink::connect(Fd socket) {
  connection_.emplace(
      loop_, std::move(socket),
      AgentConnection::Handlers{.on_event = std::bind_front(&AgentLink::on_event, this),
                                .on_output = std::bind_front(&AgentLink::on_output, this),
                                .on_sent =
                                    [this] {
                                      if (!on_hung_up_) Callback(handlers_.on_sent)();
                                    },
                                .on_closed = [this] { on_closed(); }});
  for (const auto& [number, command] : unacknowledged_) write(command, number);
  if (is_resumable_) write({});
  if (wants_output_) connection_->read_output();
}

void AgentLink::hang_up(Callback done) {
  heartbeat_.stop();
  on_hung_up_ = std::move(done);
  outputs_stored_ = outputs_received_;  // The launcher lives to write these.
  pb::Command command;
  command.mutable_hang_up();
  write({command.SerializeAsString()});
  // The launcher may exit without waiting for a silent agent.
  flush();
}

void AgentLink::send(const pb::Command& command, const SharedCommand& shared) {
  SerialisedCommand serialised{command.SerializeAsString(), shared};
  ++commands_sent_;
  if (is_resumable_) unacknowledged_.emplace_back(commands_sent_, serialised);
  write(std::move(serialised), commands_sent_);
}

void AgentLink::flush() {
  if (connection_) connection_->flush();
}

void AgentLink::read_output() {
  if (!std::exchange(wants_output_, true) && connection_) connection_->read_output();
}

void AgentLink::confirm_output(uint64_t number) {
  outputs_stored_ = number;
  if (is_resumable_) write({});
}

void AgentLink::write(SerialisedCommand command, uint64_t number) {
  if (!connection_) return;
  pb::Command numbers;
  numbers.set_number(number);
  numbers.set_events_received(events_received_);
  numbers.set_outputs_stored(outputs_stored_);
  command.own += numbers.SerializeAsString();
  connection_->send(std::move(command));
}

void AgentLink::start_heartbeat() {
  const auto on_silence = [this] {
    if (is_resumable_) {
      start_heartbeat();
      return on_tick();
    }
    connection_.reset();
    std::exchange(handlers_.on_lost, nullptr)(cat("it was silent for ", timeout_, " s"));
  };
  heartbeat_.start(timeout_, [this] { on_tick(); }, on_silence);
}

void AgentLink::on_tick() {
  // Any message is a sign of life. Heartbeats that piled up behind others would give a process that
  // is falling behind ever more to do.
  if (connection_ && connection_->queued_commands() == 0) write({});
  if (!is_resumable_ || is_interrupted_ || !is_silent()) return;
  is_interrupted_ = true;
  std::function(handlers_.on_interrupted)(Interruption::silent);
}

void AgentLink::on_event(const pb::Event& event) {
  if (on_hung_up_) return;
  heartbeat_.on_message();
  while (!unacknowledged_.empty() && unacknowledged_.front().first <= event.commands_received()) {
    unacknowledged_.pop_front();
  }
  if (std::exchange(is_interrupted_, false)) handlers_.on_restored();
  if (event.number() <= events_received_) return;
  events_received_ = event.number();
  std::function(handlers_.on_event)(event);
}

void AgentLink::on_output(const pb::Output& output) {
  if (on_hung_up_) return;
  wants_output_ = false;
  if (output.number() <= outputs_received_) return read_output();
  outputs_received_ = output.number();
  std::function(handlers_.on_output)(output);
}

void AgentLink::on_closed() {
  connection_.reset();
  if (on_hung_up_) return std::exchange(on_hung_up_, nullptr)();
  if (!is_resumable_) {
    heartbeat_.stop();
    return std::exchange(handlers_.on_lost, nullptr)("the connection closed");
  }
  is_interrupted_ = true;
  std::function(handlers_.on_interrupted)(Interruption::closed);
}

LauncherLink::LauncherLink(EventLoop& loop, Fd socket, Handlers handlers)
    : loop_(loop), handlers_(std::move(handlers)), heartbeat_(loop) {
  connect(std::move(socket));
  set_timeout(60);  // This timeout holds until the launcher sends its own.
}

void LauncherLink::set_timeout(double seconds) {
  const auto on_silence = [this, seconds] {
    if (!is_resumable_) return lose();
    set_timeout(seconds);
    on_tick(seconds);
  };
  heartbeat_.start(seconds, [this, seconds] { on_tick(seconds); }, on_silence);
}

void LauncherLink::connect(Fd socket) {
  connection_.emplace(
      loop_, std::move(socket),
      LauncherConnection::Handlers{.on_command = std::bind_front(&LauncherLink::on_command, this),
                                   .on_output_sent = handlers_.on_output_sent,
                                   .on_closed = [this] { on_closed(); }});
  for (const pb::Event& event : unacknowledged_) write(event);
  for (const pb::Output& output : unstored_) connection_->send(output);
  if (is_resumable_) acknowledge();
}

std::deque<pb::Output> LauncherLink::reset() {
  connection_.reset();
  unacknowledged_.clear();
  events_sent_ = outputs_sent_ = commands_received_ = 0;
  return std::exchange(unstored_, {});
}

void LauncherLink::close() {
  heartbeat_.stop();
  connection_.reset();
  is_resumable_ = false;
}

void LauncherLink::send(pb::Event event) {
  event.set_number(++events_sent_);
  if (is_resumable_) unacknowledged_.push_back(event);
  write(std::move(event));
}

void LauncherLink::send(pb::Output output) {
  output.set_number(++outputs_sent_);
  if (is_resumable_) unstored_.push_back(output);
  if (connection_) connection_->send(std::move(output));
}

size_t LauncherLink::output_backlog() const {
  return connection_ ? connection_->queued_outputs() : 0;
}

void LauncherLink::write(pb::Event event) {
  event.set_commands_received(commands_received_);
  if (connection_) connection_->send(std::move(event));
}

void LauncherLink::on_tick(double timeout) {
  if (connection_ && connection_->queued_events() == 0) acknowledge();
  if (!is_resumable_ || is_interrupted_ || silence() < timeout * kSilentShare) return;
  is_interrupted_ = true;
  handlers_.on_interrupted(Interruption::silent);
}

void LauncherLink::on_command(const pb::Command& command) {
  heartbeat_.on_message();
  while (!unacknowledged_.empty() &&
         unacknowledged_.front().number() <= command.events_received()) {
    unacknowledged_.pop_front();
  }
  while (!unstored_.empty() && unstored_.front().number() <= command.outputs_stored()) {
    handlers_.on_output_stored(unstored_.front());
    unstored_.pop_front();
  }
  if (command.has_hang_up()) return lose();
  if (std::exchange(is_interrupted_, false)) handlers_.on_restored();
  if (command.number() <= commands_received_) return;
  commands_received_ = command.number();
  handlers_.on_command(command);
}

void LauncherLink::on_closed() {
  if (!is_resumable_) return lose();
  connection_.reset();
  is_interrupted_ = true;
  handlers_.on_interrupted(Interruption::closed);
}

void LauncherLink::lose() {
  close();
  handlers_.on_lost();
}

}  // namespace hvd
