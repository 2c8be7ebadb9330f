// What a standing agent is told, by its flags and its YAML file.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace hvd {

struct Option;
struct OptionValue;

inline constexpr int kAgentPort = 7430;

struct ListenAddress {
  std::string host;  // Empty: every address.
  int port = kAgentPort;
};

struct AgentSpec {
  std::optional<ListenAddress> listen;
  std::string credentials;
  std::optional<int> slots;                       // None: one for each GPU, else for each core.
  std::optional<std::vector<std::string>> gpus;   // None: all that the driver shows.
  std::optional<std::vector<std::string>> users;  // None: all that the authority has signed.
  std::optional<double> drain_timeout;
  bool allow_root = false;
  std::string metrics;  // Where to serve them, as HOST:PORT.
};

// Takes "HOST:PORT", "[IPV6]:PORT", ":PORT", or a host or a port alone.
ListenAddress parse_listen_address(const std::string& text);
// The value of --metrics, for a job too. The field gets text that parse_listen_address() takes.
OptionValue metrics_value(std::string& field);
std::vector<std::string> parse_user_list(const std::string& text);

// Returns the agent's flags and keys, bound to `spec`. config/options/option.h defines a row.
std::vector<Option> agent_options(AgentSpec& spec);

AgentSpec read_agent_file(const std::string& path);

}  // namespace hvd
