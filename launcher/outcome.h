// How a launch ends.
#pragma once

#include <exception>
#include <optional>
#include <string>
#include <utility>

namespace hvd {

inline constexpr int kUsageStatus = 2;
inline constexpr int kLauncherStatus = 125;

struct Outcome {
  int status = 0;
  std::string report;       // Empty on success.
  std::optional<int> rank;  // The first to fail.
  bool interrupted = false;
};

// Thrown to end a launch before its workers have started.
struct Refusal : std::exception {
  explicit Refusal(Outcome given) : outcome(std::move(given)) {}
  [[nodiscard]] const char* what() const noexcept override { return outcome.report.c_str(); }

  Outcome outcome;
};

}  // namespace hvd
