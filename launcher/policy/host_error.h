// Why a host cannot take part in a job, and what to do about it.
#pragma once

#include <string>

namespace hvd {

struct HostError {
  std::string text;
  std::string fix;
  bool retryable = false;  // The host may still be starting, so another try is worthwhile.
  bool is_answer = false;  // The host or its cluster has answered, so the network works.
  bool is_drop = false;    // A server has closed the login unanswered, as a busy one does.
  bool is_busy = false;    // A standing agent has the slots, but other jobs hold or await them.
  int status = 0;  // The launcher's exit status, if the agent says the job cannot run there.

  // "text; fix".
  [[nodiscard]] std::string message() const {
    return fix.empty() ? text : text.substr(0, text.find_last_not_of('.') + 1) + "; " + fix;
  }
};

}  // namespace hvd
