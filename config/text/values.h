// The values that flags and job files share. A bad one throws an Error of kind invalid_argument
// that says what was expected; `prefix_errors` adds where it came from.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/error.h"
#include "config/job_spec.h"

namespace hvd {

template <typename... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  fail(ErrorKind::invalid_argument, parts...);
}

// Runs `read`, and puts "<location>: " before the message of an Error that it throws.
template <typename Read>
auto prefix_errors(const std::string& location, const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    reject(location, ": ", error.what());
  }
}

int parse_count(const std::string& text, int min, int max);
int parse_port(const std::string& text);
// Takes a number, or "auto", for which it returns none.
std::optional<int> parse_np(const std::string& text);
// Returns the seconds of "90", "90s", "500ms", "5m" or "2h".
double parse_duration(const std::string& text);
inline constexpr double kMinTimeout = 0.1;
// A timeout is a duration of at least kMinTimeout.
double parse_timeout(const std::string& text);
// Takes two durations, from 1 s to 1 h.
JobSpec::Elastic::Cooldown parse_cooldown(const std::vector<std::string>& texts);
PortRange parse_port_range(const std::string& text);
// Returns the ranks of a list such as "0,4-7", in order and without repeats.
std::vector<int> parse_ranks(const std::string& text);
// Takes interface names, addresses and CIDRs, with commas between.
std::vector<std::string> parse_interfaces(const std::string& text);
std::vector<std::string> via_names();
Via parse_via(const std::string& text);
void check_variable_name(const std::string& name);
void check_gpu_name(const std::string& name);

// Each returns YAML that the parser above reads as the same value.
std::string format_value(Via via);
std::string format_value(PortRange range);
std::string format_value(JobSpec::Elastic::Cooldown range);
std::string format_value(const std::vector<int>& ranks);

// Expands a leading "~/" and makes the path absolute. An empty `base` is the current directory.
std::string resolve_path(const std::string& path, const std::string& base = "");
// Resolves only a path. The bare name of an environment or a program stays as it is.
std::string resolve_name_or_path(const std::string& text, const std::string& base = "");
// A discovery script is a file's path or a shell command. This makes either hold in any directory.
std::string resolve_script(const std::string& text, const std::string& base = "");

}  // namespace hvd
