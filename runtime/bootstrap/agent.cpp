

#include <poll.h>

#include <atomic>

#include "common/error.h"
#include "runtime/base/socket.h"
#include "runtime/bootstrap/bootstrap.h"

namespace hvd {
namespace {

class AgentBootstrap final : public Bootstrap {
 public:
  AgentBootstrap(Descriptor socket, frames::Join request)
      : socket_(std::move(socket)), request_(std::move(request)) {}
  ~AgentBootstrap() override { stop_watching(); }

  frames::Assignment join(const CancelCheck& check_cancel) override {
    return ask<frames::Assignment>(request_, check_cancel);
  }

  std::vector<std::string> exchange(const std::string& mine,
                                    const CancelCheck& check_cancel) override {
    return ask<frames::Gathered>(frames::Contribution{mine}, check_cancel).by_rank;
  }

  void watch(Reactor& reactor, const std::function<void(const std::string&)>& on_abort) override {
    const auto look = [this, &reactor, on_abort] {
      try {
        while (next_frame()) {
        }
      } catch (const Error& error) {
        reactor.unwatch(socket_.get());
        on_abort(error.what());
      }
    };
    const auto guard = reactor.lock();
    reactor_ = &reactor;
    reactor.watch(socket_.get(), look);
    look();  // An Abort may have come in the same read as the last answer.
  }

  void stop_watching() override {
    if (reactor_ != nullptr) std::exchange(reactor_, nullptr)->unwatch(socket_.get());
  }

  void blame(const frames::PeerLost& lost) override { tell(lost); }
  void report_stall(bool fatal) override { tell(frames::Stalled{fatal}); }
  void ask_to_be_killed(const std::string& reason) override { tell(frames::Abort{reason}); }
  [[nodiscard]] int changes() const override { return changes_; }
  void announce_return() override { tell(frames::Returning{}); }
  void fail_job(const std::string& reason) override {
    tell(frames::Fatal{reason.substr(0, kMaxReasonBytes)});
  }

 private:
  // A frame this small goes out whole without waiting.
  static constexpr size_t kMaxReasonBytes = 4096;

  void tell(const frames::Frame& frame) { send_some(socket_, frames::encode(frame)); }

  // Returns a frame if a whole one is there. Throws on Abort, Dismissal or the agent's loss.
  std::optional<frames::Frame> next_frame() {
    for (;;) {
      if (std::optional<frames::Frame> frame = decoder_.next()) {
        if (const auto* abort = std::get_if<frames::Abort>(&*frame)) {
          fail(ErrorKind::aborted, abort->reason);
        }
        if (const auto* dismissal = std::get_if<frames::Dismissal>(&*frame)) {
          fail(ErrorKind::dismissed, dismissal->reason);
        }
        const auto* notice = std::get_if<frames::Notice>(&*frame);
        if (notice == nullptr) return frame;
        changes_ |= notice->changes;
        continue;
      }
      std::string bytes;
      const IoResult io = receive_some(socket_, bytes);
      if (io.error != 0) fail(ErrorKind::aborted, "hvdrun's agent on this host is gone");
      if (io.bytes == 0) return std::nullopt;
      decoder_.feed(bytes);
    }
  }

  template <typename Answer>
  Answer ask(const frames::Frame& question, const CancelCheck& check_cancel) {
    try {
      send_all(socket_, frames::encode(question), check_cancel);
    } catch (const Error& error) {
      // If the agent has hung up, what it said before that is the better message.
      if (error.kind() != ErrorKind::aborted) throw;
    }
    std::optional<frames::Frame> frame;
    while (!(frame = next_frame())) wait_for_socket(socket_, POLLIN, check_cancel);
    auto* answer = std::get_if<Answer>(&*frame);
    if (answer == nullptr) fail(ErrorKind::system, "hvdrun's agent sent an unexpected message");
    return std::move(*answer);
  }

  Descriptor socket_;
  frames::Join request_;
  std::atomic<int> changes_ = 0;
  frames::Decoder decoder_;
  Reactor* reactor_ = nullptr;
};

}  // namespace

std::unique_ptr<Bootstrap> agent_bootstrap(const std::string& socket_name, frames::Join request) {
  Descriptor socket;
  try {
    socket = connect_unix(socket_name);
  } catch (const Error& error) {
    fail(ErrorKind::aborted, "cannot reach hvdrun's agent (", error.what(),
         "). The job has ended, or this process is in another network namespace than the agent, as "
         "in a container without --network=host");
  }
  return std::make_unique<AgentBootstrap>(std::move(socket), std::move(request));
}

}  // namespace hvd
