#include "cli/attached_prompt.h"

#include <algorithm>
#include <csignal>

#include "common/address.h"
#include "common/strings.h"
#include "launcher/history/store.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

// The job's output does not show meanwhile.
constexpr std::chrono::seconds kAnswerTimeout{3};

}  // namespace

void AttachedPrompt::poll(const JobRecord& record) {
  if (!is_active(record) ||
      std::ranges::count(record.events, "breakpoint", &JobRecord::Event::kind) == 0) {
    return;
  }
  if (record.host != host_name()) {
    if (std::exchange(has_explained_, true)) return;
    return log_notice(cat("a debugger's prompt is only on the launcher's machine; try ssh -t ",
                          record.host, " hvdrun attach ", record.id));
  }
  if (!client_) client_.emplace(record);
  if (!prompt_) {
    prompt_.emplace(Prompt::Source{.view = std::bind_front(&AttachedPrompt::view, this),
                                   .type = std::bind_front(&AttachedPrompt::type, this)});
  }
  prompt_->poll();
  if (prompt_->has_input_ended() && !std::exchange(has_explained_, true)) {
    log_notice("the debugger's input has ended, so the job waits for another hvdrun attach");
  }
}

// A late answer must not be taken for the next one, and the launcher may be another by then.
std::optional<std::string> AttachedPrompt::ask(const std::string& question) {
  std::signal(SIGPIPE, SIG_IGN);  // Printing has restored the default, and the launcher may end.
  auto answer = client_ ? client_->ask(question, kAnswerTimeout) : std::nullopt;
  if (!answer) client_.reset();
  return answer;
}

std::optional<Prompt::View> AttachedPrompt::view(uint64_t position) {
  const std::string answer = ask(cat(request::kPromptView, ' ', position)).value_or("");
  const size_t line_end = answer.find('\n');
  const std::vector<std::string> words = split_words(answer.substr(0, line_end));
  if (words.size() != 2) return std::nullopt;
  return Prompt::View{.end = static_cast<uint64_t>(parse_integer(words[0]).value_or(0)),
                      .is_reading = words[1] == "1",
                      .text = answer.substr(line_end + 1)};
}

std::optional<uint64_t> AttachedPrompt::type(uint64_t position, const std::string& line) {
  const std::string text = line.empty() ? "" : ' ' + line.substr(0, line.size() - 1);
  return parse_integer(ask(cat(request::kPromptInput, ' ', position, text)).value_or(""));
}

}  // namespace hvd
