#include "runtime/transport/tcp/acceptor.h"

#include <sys/socket.h>

#include "common/local_socket.h"
#include "runtime/base/log.h"

namespace hvd {

Acceptor::~Acceptor() {
  const auto guard = reactor_.lock();
  for (const Descriptor& listener : listeners_) reactor_.unwatch(listener.get());
  while (!incoming_.empty()) drop(incoming_.begin());
}

void Acceptor::listen(Fd listener, bool is_unix) {
  Descriptor socket(std::move(listener), "listen for other ranks");
  const auto guard = reactor_.lock();
  const int fd = listeners_.emplace_back(std::move(socket)).get();
  reactor_.watch(fd, [this, fd, is_unix] { accept(fd, is_unix); });
}

void Acceptor::expect_clients(size_t count) {
  const auto guard = reactor_.lock();
  max_unverified_ = std::max(max_unverified_, count);
}

void Acceptor::accept(int listener, bool is_unix) {
  try {
    const int fd = ::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
    const bool exhausted = fd < 0 && (errno == EMFILE || errno == ENFILE);
    if (fd < 0 && !exhausted) return;
    if (!incoming_.empty() && (exhausted || incoming_.size() >= max_unverified_)) {
      drop(incoming_.begin());
      if (exhausted) return warn_of_exhaustion();
    }
    Descriptor socket(fd, "accept a connection (see ulimit -n)");
    if (is_unix && peer_user(fd) != ::geteuid()) return;
    const auto incoming = incoming_.insert(incoming_.end(), {std::move(socket), identity_});
    reactor_.watch(fd, [this, incoming] { advance(incoming); });
  } catch (const Error& error) {
    // The listener would stay readable, and the reactor would spin on it.
    reactor_.unwatch(listener);
    const std::lock_guard lock(mutex_);
    broken_ = error;
    changed_.notify_all();
  }
}

// The dropped connection may have been a rank's, which cannot know why it failed.
void Acceptor::warn_of_exhaustion() {
  if (std::exchange(has_warned_, true)) return;
  log(LogLevel::warning,
      "dropped a new connection, because too many files are open (see ulimit -n)");
}

void Acceptor::advance(IncomingRef incoming) {
  auto& [socket, handshake, said_hello, inbox] = *incoming;
  // Never read past the handshake: what follows it is for the link's owner.
  const size_t expected = said_hello ? Handshake::kClientProofBytes : Handshake::kNonceBytes;
  if (receive_some(socket, inbox, expected - inbox.size()).error != 0) return drop(incoming);
  if (inbox.size() < expected) return;
  if (!std::exchange(said_hello, true)) {
    const std::string answer = handshake.server_hello(std::exchange(inbox, {}));
    if (send_some(socket, answer).bytes != answer.size()) drop(incoming);
    return;
  }
  reactor_.unwatch(socket.get());
  if (const auto link = handshake.verify(inbox)) {
    const std::lock_guard lock(mutex_);
    verified_[*link] = std::move(socket);
    changed_.notify_all();
  }
  incoming_.erase(incoming);
}

void Acceptor::drop(IncomingRef incoming) {
  reactor_.unwatch(incoming->socket.get());
  incoming_.erase(incoming);
}

Descriptor Acceptor::await(const LinkId& link, const CancelCheck& check_cancel) {
  for (;; check_cancel()) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kCancelCheckInterval,
                      [&] { return verified_.contains(link) || broken_; });
    if (auto entry = verified_.extract(link)) return std::move(entry.mapped());
    if (broken_) throw Error(*broken_);
  }
}

}  // namespace hvd
