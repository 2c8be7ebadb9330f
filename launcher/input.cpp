#include "launcher/input.h"

#include <poll.h>
#include <sys/stat.h>

#include <cerrno>
#include <csignal>
#include <thread>

#include "common/io.h"

namespace hvd {
namespace {

bool input_is_null() {
  struct stat input{};
  struct stat null{};
  return ::fstat(STDIN_FILENO, &input) == 0 && ::stat("/dev/null", &null) == 0 &&
         S_ISCHR(input.st_mode) && input.st_rdev == null.st_rdev;
}

// On a thread, because the descriptor is shared with the shell and must stay blocking.
std::string read_piece() {
  // In the background of a terminal, a read now fails with EIO instead of suspending the launcher.
  sigset_t suspension;
  sigemptyset(&suspension);
  sigaddset(&suspension, SIGTTIN);
  ::pthread_sigmask(SIG_BLOCK, &suspension, nullptr);
  for (;;) {
    pollfd readable{STDIN_FILENO, POLLIN, 0};
    ::poll(&readable, 1, -1);
    errno = 0;
    const auto bytes = read_some(STDIN_FILENO);
    if (errno == EIO && ::isatty(STDIN_FILENO) != 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
    } else if (bytes) {
      return *bytes;
    }
  }
}

}  // namespace

Input::Input(EventLoop& loop) : loop_(loop), open_(!input_is_null()) {}

void Input::read(Taker taker) {
  taker_ = std::move(taker);
  if (piece_) return deliver();
  if (std::exchange(reading_, true)) return;
  loop_.in_background([this]() -> Callback {
    return [this, bytes = read_piece()] {
      reading_ = false;
      piece_ = bytes;
      if (taker_) deliver();
    };
  });
}

void Input::deliver() {
  const std::string bytes = std::exchange(piece_, std::nullopt).value();
  open_ = !bytes.empty();
  std::exchange(taker_, nullptr)(bytes);
}

}  // namespace hvd
