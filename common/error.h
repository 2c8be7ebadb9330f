// The project's one exception type.
#pragma once

#include <cerrno>
#include <stdexcept>
#include <string>
#include <system_error>

#include "common/text.h"

namespace hvd {

enum class ErrorKind {
  invalid_argument,  // The caller or the user made a mistake; nothing was started.
  not_initialized,
  mismatch,     // Ranks disagree about an operation; the runtime stays usable.
  aborted,      // A peer is gone or the job was stopped; the group must form again.
  interrupted,  // The caller asked to stop waiting.
  dismissed,    // An elastic job goes on without this process.
  system,       // The operating system, a library or a peer's protocol failed.
};

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  [[nodiscard]] ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

template <typename... Parts>
[[noreturn]] void fail(ErrorKind kind, const Parts&... parts) {
  throw Error(kind, cat(parts...));
}

inline std::string errno_text(int code) {
  return std::generic_category().message(code);
}

// Throws "<parts>: <errno's text>".
template <typename... Parts>
[[noreturn]] void fail_errno(const Parts&... parts) {
  const int code = errno;
  fail(ErrorKind::system, parts..., ": ", errno_text(code));
}

}  // namespace hvd
