#include "launcher/output/prompt.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

#include <utility>

#include "common/io.h"
#include "launcher/output/console.h"
#include "launcher/output/input.h"

namespace hvd {
namespace {

constexpr size_t kMaxLineBytes = size_t{64} << 10;
constexpr std::chrono::milliseconds kRedrawDelay{500};

// Others may read a terminal between our poll() and read(), and the shell needs it to stay
// blocking. So it is opened again.
Fd open_input() {
  constexpr int kFlags = O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
  Fd input(Input::is_terminal() ? ::open("/proc/self/fd/0", kFlags) : -1);
  return input ? std::move(input) : Fd(::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3));
}

}  // namespace

Prompt::Prompt(Source source)
    : source_(std::move(source)),
      input_(open_input()),
      output_(::isatty(STDOUT_FILENO) == 0 && ::isatty(STDERR_FILENO) != 0 ? STDERR_FILENO
                                                                           : STDOUT_FILENO),
      is_terminal_(Input::is_terminal()) {}

void Prompt::poll() {
  if (!show_news() || has_input_ended_) return;
  show_again_if_covered();
  const std::optional<std::string> line = read_line();
  if (!line) return;
  const std::optional<uint64_t> after_echo = source_.type(position_, *line);
  if (!is_terminal_ || ::isatty(output_) == 0 || line->empty()) {
    show_news();  // The line comes straight after its prompt.
    return;
  }
  console::note_echo();
  if (!after_echo) return;
  position_ = *after_echo;
  last_line_.clear();
}

bool Prompt::show_news() {
  const std::optional<View> view = source_.view(position_);
  if (!view) return false;
  position_ = view->end;
  if (view->text.empty()) return view->is_reading;
  const std::string whole = last_line_ + view->text;
  console::write_prompt(output_, console::is_prompt_open() ? view->text : whole);
  last_line_ = whole.substr(whole.rfind('\n') + 1);
  return view->is_reading;
}

// Other ranks' lines have come after the prompt.
void Prompt::show_again_if_covered() {
  if (console::is_prompt_open()) {
    seen_at_ = Clock::now();
  } else if (::isatty(output_) != 0 && Clock::now() > seen_at_ + kRedrawDelay) {
    console::write_prompt(output_, last_line_);
    seen_at_ = Clock::now();
  }
}

// A byte at a time, because what follows the line may be for the script, or for the shell.
std::optional<std::string> Prompt::read_line() {
  while (!typed_.ends_with('\n')) {
    pollfd state{input_.get(), POLLIN, 0};
    if (input_ && (Input::is_in_background() || ::poll(&state, 1, 0) <= 0)) return std::nullopt;
    const std::optional<std::string> byte = read_some(input_.get(), 1);
    if (!byte) return std::nullopt;
    if (byte->empty() && typed_.empty()) {
      // A terminal that has hung up must not quit the debugger, as Ctrl-D does.
      has_input_ended_ = !is_terminal_ || (state.revents & (POLLHUP | POLLERR)) != 0;
      return has_input_ended_ ? std::nullopt : byte;
    }
    typed_ += byte->empty() ? "\n" : *byte;
    if (typed_.size() > kMaxLineBytes) {
      has_input_ended_ = true;  // That is a script's data, and no command.
      return std::nullopt;
    }
  }
  return std::exchange(typed_, "");
}

}  // namespace hvd
