#include "agent/input_pipe.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>

#include <utility>

#include "agent/pipe_readers.h"

namespace hvd {
namespace {

constexpr std::chrono::milliseconds kPollPeriod{50};

}  // namespace

InputPipe::InputPipe(EventLoop& loop, Fd writing_end, std::function<void(size_t)> on_taken)
    : pipe_(loop, std::move(writing_end)), timer_(loop), on_taken_(std::move(on_taken)) {
  // A pipe of one page is writable only when it is empty, which is the event that we wait for.
  ::fcntl(pipe_.get(), F_SETPIPE_SZ, 1);
}

void InputPipe::feed(std::string chunk) {
  if (chunk.empty()) close();
  if (!pipe_) return;
  chunk_ = std::move(chunk);
  write_more();
}

void InputPipe::when_awaited(pid_t ancestor, Callback callback) {
  if (!pipe_) return;
  if (may_wait_to_read(ancestor, pipe_.get())) return callback();
  timer_.start(kPollPeriod, [this, ancestor, callback = std::move(callback)] {
    when_awaited(ancestor, callback);
  });
}

void InputPipe::close() {
  if (!pipe_) return;
  const size_t taken = written_ - std::min(written_, unread());
  pipe_.close();
  timer_.cancel();
  if (taken > 0) on_taken_(taken);
}

void InputPipe::write_more() {
  if (written_ < chunk_.size()) {
    const ssize_t size = ::write(pipe_.get(), &chunk_[written_], chunk_.size() - written_);
    if (size < 0 && errno != EAGAIN) return close();
    if (size > 0) written_ += size;
    return pipe_.when_writable([this] { write_more(); });
  }
  if (unread() == 0) return on_taken_(std::exchange(written_, 0));
  pollfd state{pipe_.get(), POLLOUT, 0};
  ::poll(&state, 1, 0);
  if ((state.revents & POLLERR) != 0) return close();
  // Its reader may have made the pipe larger, and then no event says that it is empty.
  timer_.start(kPollPeriod, [this] { write_more(); });
}

size_t InputPipe::unread() const {
  int bytes = 0;
  ::ioctl(pipe_.get(), FIONREAD, &bytes);
  return bytes;
}

}  // namespace hvd
