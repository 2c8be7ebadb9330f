#include "launcher/output/screen.h"

#include <unistd.h>

#include <algorithm>
#include <ctime>

#include "common/address.h"
#include "common/strings.h"
#include "common/text.h"
#include "launcher/output/console.h"

namespace hvd {
namespace {

constexpr std::chrono::milliseconds kTailDelay{100};
constexpr size_t kMaxTailBytes = 4096;

std::string timestamp_text() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  char text[64];
  return {text, std::strftime(text, sizeof text, "%a %b %e %T %Y", ::localtime_r(&now, &local))};
}

int descriptor_of(WorkerStream source) {
  return source.is_stderr ? STDERR_FILENO : STDOUT_FILENO;
}

bool colour_is_wanted() {
  const Environment environment = current_environment();
  return value_of(environment, "NO_COLOR").empty() && value_of(environment, "TERM") != "dumb";
}

// Replaces each ${NAME} or $NAME that has a value.
std::string substitute(std::string_view text, const Environment& values) {
  std::string result;
  while (!text.empty()) {
    size_t length = 0;
    for (const auto& [name, value] : values) {
      for (const std::string& form : {cat("${", name, '}'), '$' + name}) {
        if (length > 0 || !text.starts_with(form)) continue;
        result += value;
        length = form.size();
      }
    }
    if (length == 0) result += text[length++];
    text.remove_prefix(length);
  }
  return result;
}

bool looks_like_prompt(std::string_view tail) {
  return tail.size() >= 2 && tail.ends_with(' ') &&
         contains(")>?:]", tail.substr(tail.size() - 2, 1));
}

}  // namespace

std::string plain_prefix(WorkerStream source, bool timestamp) {
  return cat(timestamp ? timestamp_text() : "", '[', source.rank,
             source.is_stderr ? "]<stderr>:" : "]<stdout>:");
}

Screen::Screen(EventLoop& loop, const JobSpec& spec, bool rank_0_has_input)
    : options_(spec.output),
      role_(spec.torchrun.role),
      rank_0_has_input_(rank_0_has_input),
      is_terminal_{::isatty(STDOUT_FILENO) != 0, ::isatty(STDERR_FILENO) != 0},
      wants_colour_(colour_is_wanted()),
      timer_(loop) {}

bool Screen::shows(WorkerStream source) const {
  const auto allows = [](const std::vector<int>& list, int number) {
    return list.empty() || std::ranges::binary_search(list, number);
  };
  const bool is_redirected = options_.redirects.has(source.local_rank, source.is_stderr) &&
                             !options_.tee.has(source.local_rank, source.is_stderr);
  return !source.on_other_node && !is_redirected && allows(options_.ranks, source.rank) &&
         allows(options_.local_ranks, source.local_rank);
}

void Screen::write(WorkerStream source, std::string_view bytes, std::function<void(int)> done) {
  if (!shows(source)) {
    const auto shown = streams_.find(source);
    if (shown == streams_.end()) return console::write(descriptor_of(source), "", std::move(done));
    // The worker was shown under another rank, and its last line is finished under that one.
    source.rank = shown->second.rank;
    bytes = "";
  }
  Stream& stream = streams_[source];
  stream.rank = source.rank;
  const std::string start = prefix(source);
  std::string lines = bytes.empty() ? stream.lines.finish(start) : stream.lines.feed(bytes, start);
  if (!lines.empty()) {
    stream.redraws = lines.ends_with('\r');
    if (open_ && open_->source == source) {
      lines.erase(0, start.size() + open_->shown);
      open_.reset();
    }
    close_open_line();
  }
  console::write(descriptor_of(source), std::move(lines), std::move(done));
  if (bytes.empty()) streams_.erase(source);
  // Do not re-arm the timer, or a bar that is redrawn often would always be a step behind.
  if (!should_show_tail(source) || std::exchange(next_tail_, source)) return;
  timer_.start(kTailDelay, [this] { show_tail(std::exchange(next_tail_, std::nullopt).value()); });
}

std::string Screen::prefix(WorkerStream source) const {
  if (options_.tee.has(source.local_rank, source.is_stderr)) {
    static const std::string host = host_name();
    return substitute(options_.tee_prefix, {{"role_name", role_},
                                            {"local_rank", cat(source.local_rank)},
                                            {"rank", cat(source.rank)},
                                            {"hostname", host}});
  }
  if (!options_.prefix) return options_.timestamps ? timestamp_text() + ' ' : "";
  std::string plain = plain_prefix(source, options_.timestamps);
  if (!wants_colour_ || !is_terminal_[source.is_stderr ? 1 : 0]) return plain;
  // The colours run from green to cyan, because red would read as an error.
  return cat("\033[", 32 + source.rank % 5, 'm', plain, "\033[0m");
}

bool Screen::should_show_tail(WorkerStream source) const {
  const auto found = streams_.find(source);
  if (found == streams_.end()) return false;
  const Stream& stream = found->second;
  const std::string_view tail = stream.lines.tail();
  if (tail.empty() || tail.size() > kMaxTailBytes) return false;
  const bool may_prompt = source.worker == 0 && rank_0_has_input_;
  if (is_terminal_[source.is_stderr ? 1 : 0]) return may_prompt || stream.redraws;
  return may_prompt && looks_like_prompt(tail);
}

void Screen::show_tail(WorkerStream source) {
  if (!should_show_tail(source)) return;
  const std::string_view tail = streams_.at(source).lines.tail();
  const bool continues = open_ && open_->source == source;
  if (!continues) close_open_line();
  console::write(descriptor_of(source),
                 continues ? cat(tail.substr(open_->shown)) : cat(prefix(source), tail));
  open_ = {source, tail.size()};
}

void Screen::close_open_line() {
  if (!open_) return;
  const WorkerStream source = std::exchange(open_, std::nullopt)->source;
  const bool erases = streams_.at(source).redraws && is_terminal_[source.is_stderr ? 1 : 0];
  console::write(descriptor_of(source), erases ? "\r\033[K" : "\n");
}

}  // namespace hvd
