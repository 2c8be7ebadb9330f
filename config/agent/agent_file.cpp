#include "config/agent/agent_file.h"

#include <algorithm>
#include <filesystem>

#include "common/address.h"
#include "common/strings.h"
#include "config/hosts/host_list.h"
#include "config/text/text_file.h"
#include "config/text/yaml_values.h"

namespace hvd {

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

std::vector<std::string> parse_gpu_list(const std::string& text) {
  if (text == "none") return {};
  std::vector<std::string> gpus = split_list(text);
  for (const std::string& gpu : gpus) {
    check_gpu_name(gpu);
    if (std::ranges::count(gpus, gpu) > 1) reject("GPU ", gpu, " is listed twice");
  }
  return gpus;
}

std::vector<std::string> parse_user_list(const std::string& text) {
  std::vector<std::string> users = split_list(text);
  if (users.empty()) reject("name at least one user");
  std::ranges::for_each(users, check_user_name);
  return users;
}

AgentSpec read_agent_file(const std::string& path) {
  using Node = const Yaml&;
  const Yaml::Ptr root = parse_yaml(read_text_file(path), path);
  root->expect(Yaml::Kind::map, "a mapping of keys, such as 'credentials: host.pem'");
  check_version(*root, "agents' configurations");
  // Passing over a list that has lost its last name would let everyone in.
  for (const auto& [key, value] : root->entries) {
    if (key->text != "users" || value->kind != Yaml::Kind::null) continue;
    reject(key->location, ": name at least one user, or leave 'users' out to allow all");
  }
  const std::string folder = std::filesystem::path(resolve_path(path)).parent_path();
  const auto in_folder = [&](const std::string& text) { return resolve_path(text, folder); };
  const auto again = [](Node node, const std::vector<std::string>& items, const auto& parse) {
    return prefix_errors(node.location, [&] { return parse(join(items, ",")); });
  };
  AgentSpec spec;
  read_keys(
      *root,
      {{"version", [](Node) {}},
       {"listen",
        [&](Node n) { spec.listen = n.read("an address in quotes", parse_listen_address); }},
       {"credentials", [&](Node n) { spec.credentials = n.read("a path", in_folder); }},
       {"slots", [&](Node n) { spec.slots = count_of(n, 1, kMaxRanksPerHost); }},
       {"gpus", [&](Node n) { spec.gpus = again(n, gpus_of(n), parse_gpu_list); }},
       {"users", [&](Node n) { spec.users = again(n, list_of(n, split_list), parse_user_list); }},
       {"drain_timeout",
        [&](Node n) { spec.drain_timeout = n.read("a duration", parse_duration); }},
       {"allow_root", [&](Node n) { spec.allow_root = boolean_of(n); }}});
  return spec;
}

}  // namespace hvd
