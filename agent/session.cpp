#include "agent/session.h"

#include <algorithm>
#include <csignal>

#include "agent/agent.h"
#include "agent/inventory.h"
#include "agent/startup_archive.h"
#include "common/error.h"
#include "common/io.h"
#include "common/resource_limits.h"
#include "proto/python_state.h"
#include "proto/variables.h"

namespace hvd {
namespace {

// Signals that have handlers keep them, and Session::report_signal ignores those.
void ignore_unhandled(uint32_t signals) {
  for (int signal = 1; signal_bit(signal) != 0; ++signal) {
    struct sigaction action{};
    if ((signals & signal_bit(signal)) == 0 || signal == SIGCHLD) continue;
    ::sigaction(signal, nullptr, &action);
    if (action.sa_handler == SIG_DFL) std::signal(signal, SIG_IGN);
  }
}

}  // namespace

Session::Session(EventLoop& loop, Fd socket, Role role)
    : loop_(loop),
      role_(role),
      launcher_(loop, std::move(socket),
                {.on_command =
                     [this](const pb::Command& command) {
                       // No exception may escape from here, or the link would stop reading.
                       try {
                         handle_command(command);
                       } catch (const std::exception& error) {
                         report_failure(error.what());
                       }
                     },
                 .on_writable = [this] { attempt_->resume_output(); },
                 .on_absent = [this] { act_without_launcher(); },
                 .on_taken_over = [this] { return on_taken_over(); },
                 .on_lost = [this] { on_launcher_lost(); }}),
      subreapers_(loop),
      fork_servers_(loop, subreapers_, std::bind_front(&Session::report, this)),
      oom_watch_(loop),
      snapshots_(loop, request_, std::bind_front(&Session::report_snapshots, this)) {
  begin_attempt();
}

void Session::begin_attempt() {
  attempt_.emplace(Attempt::Context{.loop = loop_,
                                    .launcher = launcher_,
                                    .subreapers = subreapers_,
                                    .fork_servers = fork_servers_,
                                    .oom_watch = oom_watch_,
                                    .request = request_,
                                    .prepared = prepared_,
                                    .report = std::bind_front(&Session::report, this),
                                    .send_output = std::bind_front(&Session::send_output, this)});
}

void Session::relay_signal(int signal) {
  // Outside Slurm, the sender is a scheduler that signals every process, the workers included.
  if (role_ == Role::slurm_task) attempt_->relay_signal(signal);
}

void Session::report_signal(int signal) {
  if (signal != kDrainSignal && (request_.ignored_signals() & signal_bit(signal)) != 0) return;
  was_signalled_ = true;
  // The host may be gone before its workers are.
  snapshots_.store().flush();
  was_told_to_stop_ = was_told_to_stop_ || signal != kDrainSignal;
  pb::Event event;
  event.set_signalled(signal);
  report(std::move(event));
}

void Session::report_failure(const std::string& text) {
  pb::Event event;
  event.set_failed(text);
  report(std::move(event));
}

void Session::handle_command(const pb::Command& command) {
  if (command.has_batch_log_position()) {
    batch_log_position_ = command.batch_log_position();
    return;
  }
  if (command.has_snapshots()) return snapshots_.handle_command(command.snapshots());
  if (command.has_burn_in()) return burn_in(command.burn_in());
  if (command.has_sync()) return sync_ ? sync_->handle_command(command.sync()) : void();
  if (command.has_prepare()) prepare(command.prepare());
  attempt_->handle_command(command);
  if (command.start().report_versions()) report_versions();
}

void Session::burn_in(const pb::BurnInCommand& command) {
  if (command.has_deliver()) return burn_in_ ? burn_in_->deliver(command.deliver()) : void();
  burn_in_.reset();
  if (!command.has_begin()) return;
  burn_in_.emplace(loop_, plain_process_, prepared_.processors, command,
                   [this](pb::Event event) { launcher_.send(std::move(event)); });
}

void Session::report_versions() {
  // Any other command may bring its own Python, or need none.
  const bool is_known =
      !prepared_.is_wrapped &&
      (prepared_.is_python || !request_.conda().empty() || !request_.venv().empty());
  pb::Event event;
  event.mutable_versions();
  if (!is_known) return launcher_.send(std::move(event));
  loop_.in_background([this, event, process = plain_process_]() mutable -> Callback {
    add_variables(find_versions(process), *event.mutable_versions()->mutable_versions());
    return [this, event] {
      if (!launcher_lost_) launcher_.send(event);
    };
  });
}

void Session::prepare(const pb::Prepare& request) {
  if (attempt_->has_begun()) begin_attempt();
  burn_in_.reset();
  request_ = request;
  ignore_unhandled(request.ignored_signals());
  snapshots_.begin_attempt();
  if (!request.has_sync()) return check_host({});
  sync_.emplace(
      loop_, request,
      SyncReceiver::Handlers{.send = [this](pb::Event event) { launcher_.send(std::move(event)); },
                             .on_done = std::bind_front(&Session::check_host, this)});
}

void Session::check_host(const pb::Prepared& found) {
  loop_.in_background([this, found, request = request_, last = prepared_.activation]() -> Callback {
    // A missing file would only be a consequence of a copy that has failed.
    const bool has_failed = std::ranges::any_of(found.problems(), &pb::Problem::status);
    Preparation preparation = has_failed ? Preparation{} : prepare_host(request, last);
    preparation.report.MergeFrom(found);
    return [this, preparation] {
      prepared_ = preparation;
      plain_process_ = prepared_.process;
      for (auto& [name, value] : snapshots_.store().variables()) {
        prepared_.process.environment[name] = value;
      }
      if (request_.inject()) add_startup_code(prepared_.process.environment);
      attempt_->on_prepared();
    };
  });
}

// Where hvdrun is installed, hvdrun.pth finds the archive. Any other Python needs PYTHONPATH, from
// which it removes the archive at once. Other programs would not, so theirs stays as it is.
void Session::add_startup_code(Environment& environment) {
  if (!startup_archive_) {
    startup_archive_ = private_memory_file("hvdrun-startup");
    if (!write_all(startup_archive_.get(), startup_archive())) {
      fail(ErrorKind::system, "cannot store the workers' startup code: ", write_error_text(errno));
    }
  }
  const std::string path = path_for_others(startup_archive_.get());
  environment[python_state::kStartupVariable] = path;
  if (!prepared_.is_python) return;
  std::string& search_path = environment["PYTHONPATH"];
  search_path = search_path.empty() ? path : cat(path, ':', search_path);
}

void Session::report(pb::Event event) {
  attempt_->note(event);
  launcher_.send(std::move(event));
  if (launcher_.is_absent()) act_without_launcher();
}

void Session::report_snapshots(pb::Event event) {
  if (launcher_lost_ || launcher_.is_absent()) snapshots_.on_launcher_absent();
  if (!launcher_lost_) return launcher_.send(std::move(event));
  if (!event.snapshots().has_warning()) return;
  pb::Output line;
  line.set_worker(-1);
  line.set_kind(pb::Output::STDERR);
  line.set_data(cat("hvdrun: warning: ", event.snapshots().warning(), '\n'));
  batch_log_ ? batch_log_->write(0, line) : void(write_all(STDERR_FILENO, line.data()));
}

void Session::send_output(pb::Output output) {
  if (was_signalled_) output.set_is_reusable(false);
  if (output.kind() == pb::Output::END) {
    // The launcher may end the agent as soon as it has this.
    const auto send = [this, output] { launcher_.send(output); };
    const bool is_last = was_signalled_ || !output.is_reusable() || snapshots_.was_told_to_flush();
    return is_last ? flush_snapshots(send) : send();
  }
  if (!batch_log_) return launcher_.send(std::move(output));
  batch_log_->write(attempt_->first_rank(output.worker()), output);
}

pb::Event Session::on_taken_over() {
  snapshots_.on_taken_over();
  pb::Event event;
  *event.mutable_agent_state() = attempt_->hand_over();
  // An agent on the launcher's machine has had its variables by inheritance.
  if (request_.inherited().empty()) {
    add_variables(current_environment(), *event.mutable_agent_state()->mutable_inherited());
  }
  return event;
}

void Session::act_without_launcher() {
  if (launcher_lost_) return;
  snapshots_.on_launcher_absent();
  // A scheduler or the host's shutdown allows only so much time.
  was_told_to_stop_ ? launcher_.give_up() : attempt_->act_without_launcher();
}

void Session::on_launcher_lost() {
  launcher_lost_ = true;
  if (sync_) sync_->abandon();
  burn_in_.reset();
  if (request_.has_batch_log()) {
    batch_log_.emplace(request_.batch_log(), batch_log_position_);
    while (auto output = launcher_.take_output()) send_output(std::move(*output));
  }
  snapshots_.on_launcher_absent();
  // The workers may use up a grace period that is also the agent's.
  if (!attempt_->is_done()) snapshots_.store().flush();
  attempt_->abandon();
  fork_servers_.stop();
}

}  // namespace hvd
