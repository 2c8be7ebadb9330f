#include "runtime/transport/tcp/acceptor.h"

#include "runtime/base/log.h"

namespace hvd {

Switchboard::~Switchboard() {
  const auto guard = reactor_.lock();
  for (const Descriptor& listener : listeners_) reactor_.unwatch(listener.get());
  while (!calls_.empty()) hang_up(calls_.begin());
}

void Switchboard::listen(Descriptor listener, bool is_unix) {
  const auto guard = reactor_.lock();
  const int fd = listeners_.emplace_back(std::move(listener)).get();
  reactor_.watch(fd, [this, fd, is_unix] { accept(fd, is_unix); });
}

void Switchboard::expect_callers(size_t count) {
  const auto guard = reactor_.lock();
  most_unproved_ = std::max(most_unproved_, count);
}

void Switchboard::accept(int listener, bool is_unix) {
  try {
    const int fd = ::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
    const bool exhausted = fd < 0 && (errno == EMFILE || errno == ENFILE);
    if (fd < 0 && !exhausted) return;
    if (!calls_.empty() && (exhausted || calls_.size() >= most_unproved_)) {
      hang_up(calls_.begin());
      if (exhausted) return warn_of_exhaustion();
    }
    Descriptor socket(fd, "accept a connection (see ulimit -n)");
    if (is_unix && !peer_is_same_user(socket)) return;
    const auto call = calls_.insert(calls_.end(), {std::move(socket), identity_});
    reactor_.watch(fd, [this, call] { hear(call); });
  } catch (const Error& error) {
    // The listener would stay readable, and the reactor would spin on it.
    reactor_.unwatch(listener);
    const std::lock_guard lock(mutex_);
    broken_ = error;
    changed_.notify_all();
  }
}

// The call that had to make room may have been a rank's, which cannot know why it failed.
void Switchboard::warn_of_exhaustion() {
  if (std::exchange(has_warned_, true)) return;
  log(LogLevel::warning, "hung up on a caller, because too many files are open (see ulimit -n)");
}

void Switchboard::hear(CallRef call) {
  // Never more than the handshake: what follows it is for the link's owner.
  const size_t expected = call->answered ? Handshake::kClaimBytes : Handshake::kNonceBytes;
  if (receive_some(call->socket, call->inbox, expected - call->inbox.size()).error != 0) {
    return hang_up(call);
  }
  if (call->inbox.size() < expected) return;
  if (!call->answered) {
    call->answered = true;
    const std::string answer = call->handshake.answer(std::exchange(call->inbox, {}));
    if (send_some(call->socket, answer).bytes != answer.size()) hang_up(call);
    return;
  }
  reactor_.unwatch(call->socket.get());
  if (const auto link = call->handshake.admit(call->inbox)) {
    const std::lock_guard lock(mutex_);
    proved_[*link] = std::move(call->socket);
    changed_.notify_all();
  }
  calls_.erase(call);
}

void Switchboard::hang_up(CallRef call) {
  reactor_.unwatch(call->socket.get());
  calls_.erase(call);
}

Descriptor Switchboard::await(const LinkId& link, const Checkpoint& checkpoint) {
  for (;; checkpoint()) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kCheckpointInterval, [&] { return proved_.contains(link) || broken_; });
    if (auto entry = proved_.extract(link)) return std::move(entry.mapped());
    if (broken_) throw Error(*broken_);
  }
}

}  // namespace hvd
