#include "config/agent/agent_file.h"

#include <algorithm>

#include "common/address.h"
#include "common/strings.h"
#include "config/hosts/host_list.h"
#include "config/options/option_file.h"
#include "config/options/value_types.h"

namespace hvd {
namespace {

std::vector<std::string> parse_gpu_list(const std::string& text) {
  if (text == "none") return {};
  std::vector<std::string> gpus = split_list(text);
  for (const std::string& gpu : gpus) {
    check_gpu_name(gpu);
    if (std::ranges::count(gpus, gpu) > 1) reject("GPU ", gpu, " is listed twice");
  }
  return gpus;
}

// A file has a list. A flag has numbers or UUIDs with commas between, or "none".
std::vector<std::string> read_gpus(const OptionInput& input) {
  if (input.source == Source::file) gpus_of(input.node);
  return parse_list(input, parse_gpu_list);
}

}  // namespace

ListenAddress parse_listen_address(const std::string& text) {
  if (text.empty())
    reject("expected an address such as :", kAgentPort, " or 10.1.0.5:", kAgentPort);
  if (IpAddress::parse(text)) return {.host = text};
  // Port 0 lets the kernel choose.
  const auto port = [](const std::string& digits) { return parse_count(digits, 0, 65535); };
  if (all_digits(text)) return {.port = port(text)};
  ListenAddress address{.host = text};
  if (const size_t colon = text.rfind(':'); colon != std::string::npos && !text.ends_with(']')) {
    address = {text.substr(0, colon),
               prefix_errors("the port", [&] { return port(text.substr(colon + 1)); })};
  }
  if (address.host.starts_with('[') && address.host.ends_with(']')) {
    address.host = address.host.substr(1, address.host.size() - 2);
  }
  if (!IpAddress::parse(address.host) && address.host.find_first_of(":/[] ") != std::string::npos) {
    reject("expected HOST:PORT, [IPV6]:PORT or :PORT, not ", in_quotes(text));
  }
  return address;
}

OptionValue metrics_value(std::string& field) {
  return scalar_value(
      field, "HOST:PORT", "an address in quotes", "address", [](const std::string& text) {
        // The metrics need no password, so a port alone must not open them to the whole network.
        const size_t colon = text.rfind(':');
        if (colon == std::string::npos || text.ends_with(']') || IpAddress::parse(text)) {
          reject("expected HOST:PORT, as in localhost:9400, or :PORT for every address, not ",
                 in_quotes(text));
        }
        parse_listen_address(text);
        return text;
      });
}

std::vector<std::string> parse_user_list(const std::string& text) {
  std::vector<std::string> users = split_list(text);
  if (users.empty()) reject("name at least one user");
  std::ranges::for_each(users, check_user_name);
  return users;
}

// clang-format off
Options agent_options(AgentSpec& spec) {
  const auto read_users = [](const OptionInput& input) { return parse_list(input, parse_user_list); };
  const auto set_address = [&spec](const OptionInput& input) {
    spec.listen = input.node.read("an address in quotes", parse_listen_address);
  };
  return {
    {{}, "version", version_value()},
    {{"--listen"}, "listen", {"ADDR", "", set_address}, "HOST:PORT, or :PORT for every address", cat("port ", kAgentPort)},
    {{"--credentials"}, "credentials", path_value(spec.credentials, "FILE"), "This host's file from hvdrun credentials"},
    {{"--slots"}, "slots", count_value(spec.slots, 1, kMaxRanksPerHost), "Slots to give out", "one for each GPU, else for each core"},
    {{"--gpus"}, "gpus", field_value(spec.gpus, "LIST", "", read_gpus), "GPUs to give out, or 'none'", "all"},
    {{"--users"}, "users", field_value(spec.users, "LIST", "", read_users), "Who may start jobs", "every user of the authority"},
    {{"--drain-timeout"}, "drain_timeout", duration_value(spec.drain_timeout), "After SIGTERM, until jobs are stopped", "never"},
    {{"--metrics"}, "metrics", metrics_value(spec.metrics), "Serve Prometheus metrics there"},
    {{"--allow-root"}, "allow_root", switch_value(spec.allow_root), "Start even as root, and so run every job as root"},
  };
}
// clang-format on

AgentSpec read_agent_file(const std::string& path) {
  const Yaml::Ptr root =
      read_versioned_file(path, "agents' configurations", "credentials: host.pem");
  // Passing over a list that has lost its last name would let everyone in.
  for (const auto& [key, value] : root->entries) {
    if (key->text != "users" || value->kind != Yaml::Kind::null) continue;
    reject(key->location, ": name at least one user, or leave 'users' out to allow all");
  }
  AgentSpec spec;
  read_keys(agent_options(spec), {*root, Source::file, folder_of(path)});
  return spec;
}

}  // namespace hvd
