#include "launcher/output/input.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include <cerrno>
#include <csignal>

#include "common/io.h"
#include "common/resource_limits.h"

namespace hvd {
namespace {

constexpr size_t kChunkBytes = size_t{64} << 10;

struct stat stat_input() {
  struct stat input{};
  ::fstat(STDIN_FILENO, &input);
  return input;
}

// nohup leaves a descriptor that is open only for writing.
bool input_is_null() {
  const struct stat input = stat_input();
  struct stat null{};
  return (::fcntl(STDIN_FILENO, F_GETFL) & O_ACCMODE) == O_WRONLY ||
         (::stat("/dev/null", &null) == 0 && S_ISCHR(input.st_mode) &&
          input.st_rdev == null.st_rdev);
}

bool input_is_readable(int milliseconds) {
  pollfd readable{STDIN_FILENO, POLLIN, 0};
  return ::poll(&readable, 1, milliseconds) > 0;
}

}  // namespace

// A thread does the waiting, because the shell shares the descriptor, which must stay blocking.
class Input::Fetcher {
 public:
  using Done = std::function<void(std::optional<std::string>)>;

  explicit Fetcher(Kind kind) : kind_(kind) {}

  void request(bool may_read) const { write_all(requests_.second.get(), may_read ? "r" : "p"); }

  // `done` gets a chunk, or nullopt for an offer.
  void run(const Done& done) const {
    // A read in the background of a terminal now fails with EIO, and does not suspend us.
    sigset_t suspension;
    sigemptyset(&suspension);
    sigaddset(&suspension, SIGTTIN);
    ::pthread_sigmask(SIG_BLOCK, &suspension, nullptr);
    for (std::string request; !(request = read_up_to(requests_.first.get(), 1)).empty();) {
      done(kind_ == Kind::terminal ? from_terminal(request == "r") : peek());
    }
  }

 private:
  static std::optional<std::string> from_terminal(bool may_read) {
    if (may_read && !is_in_background() && input_is_readable(0)) {
      errno = 0;
      auto bytes = read_some(STDIN_FILENO);
      if (bytes && (errno != EIO || !is_in_background())) return bytes;
    }
    while (!input_is_readable(-1) || is_in_background()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
    }
    return std::nullopt;
  }

  [[nodiscard]] std::optional<std::string> peek() const {
    std::string chunk(kChunkBytes, '\0');
    for (;;) {
      input_is_readable(-1);
      const ssize_t size = peek_into(chunk);
      if (size < 0 && (errno == EAGAIN || errno == EINTR)) continue;
      chunk.resize(std::max<ssize_t>(size, 0));
      return chunk;
    }
  }

  ssize_t peek_into(std::string& chunk) const {
    if (kind_ == Kind::socket) return ::recv(STDIN_FILENO, chunk.data(), chunk.size(), MSG_PEEK);
    if (kind_ == Kind::file) {
      return ::pread(STDIN_FILENO, chunk.data(), chunk.size(), ::lseek(STDIN_FILENO, 0, SEEK_CUR));
    }
    const ssize_t size = ::tee(STDIN_FILENO, copy_.second.get(), chunk.size(), SPLICE_F_NONBLOCK);
    if (size > 0) chunk = read_up_to(copy_.first.get(), size);
    return size;
  }

  Kind kind_;
  std::pair<Fd, Fd> requests_ = make_pipe();
  std::pair<Fd, Fd> copy_ = make_pipe();
};

Input::Input(EventLoop& loop) : kind_(Kind::terminal), open_(!input_is_null()) {
  if (!open_) return;
  const mode_t mode = stat_input().st_mode;
  if (S_ISREG(mode) || S_ISBLK(mode)) kind_ = Kind::file;
  if (S_ISFIFO(mode)) kind_ = Kind::pipe;
  if (S_ISSOCK(mode)) kind_ = Kind::socket;
  fetcher_ = std::make_shared<Fetcher>(kind_);
  const auto done = [this, &loop](std::optional<std::string> chunk) {
    loop.post([this, chunk = std::move(chunk)] {
      fetching_ = false;
      chunk_ = chunk;
      deliver();
    });
  };
  make_thread([fetcher = fetcher_, done] { fetcher->run(done); }).detach();
}

bool Input::is_terminal() {
  return ::isatty(STDIN_FILENO) != 0;
}

bool Input::is_in_background() {
  const pid_t foreground = ::tcgetpgrp(STDIN_FILENO);
  return foreground > 0 && foreground != ::getpgrp();
}

void Input::peek(Reader reader) {
  // A device that is no terminal, such as /dev/urandom, keeps nothing for a later reader.
  fetch(std::move(reader), kind_ == Kind::terminal && !is_terminal());
}

void Input::read(Reader reader) {
  fetch(std::move(reader), true);
}

void Input::fetch(Reader reader, bool may_read) {
  reader_ = std::move(reader);
  if (chunk_) return deliver();
  if (!std::exchange(fetching_, true)) fetcher_->request(may_read);
}

void Input::deliver() {
  const std::optional<Reader> reader = std::exchange(reader_, std::nullopt);
  if (!reader) return;
  if (!chunk_) return reader->on_offer();
  open_ = !chunk_->empty();
  reader->on_chunk(*chunk_);
}

bool Input::consume(size_t bytes) {
  if (!chunk_) return false;
  bytes = std::min(bytes, chunk_->size());
  if (kind_ == Kind::file) {
    ::lseek(STDIN_FILENO, static_cast<off_t>(bytes), SEEK_CUR);
  } else if (int available = 0;
             kind_ != Kind::terminal && ::ioctl(STDIN_FILENO, FIONREAD, &available) == 0) {
    // Read only what is there: another process may have read it, and the loop must not block.
    read_up_to(STDIN_FILENO, std::min<size_t>(bytes, available));
  }
  if (!chunk_->erase(0, bytes).empty()) return false;
  chunk_.reset();
  return true;
}

}  // namespace hvd
