#include "config/job/host_options.h"

#include <algorithm>
#include <iterator>

#include "config/hosts/host_list.h"
#include "config/options/option_file.h"
#include "config/options/value_types.h"

namespace hvd {
namespace {

std::string parse_user(const std::string& text) {
  check_user_name(text);
  return text;
}

std::vector<std::string> read_gpus(const OptionInput& input) {
  std::vector<std::string> gpus = gpus_of(input.node);
  if (gpus.empty()) reject(input.node.location, ": name at least one GPU, or leave 'gpus' out");
  return gpus;
}

// The name may be a range, whose hosts each get a copy of the GPUs. `gpus` counts all such copies.
std::vector<Host> read_host_mapping(const Yaml& node, size_t& gpus) {
  Host given;
  read_keys(host_options(given), {node, Source::file}, {"; NAME:SLOTS is written without a blank"});
  std::vector<Host> hosts;
  if (const Yaml* name = node.find("name")) hosts = name->read("a host name", parse_host_entries);
  if (hosts.empty()) reject(node.location, ": this host needs a 'name'");
  gpus += hosts.size() * given.gpus.size();
  if (gpus > kMaxRanks) reject(node.location, ": over the limit of ", kMaxRanks, " GPUs");
  for (Host& host : hosts) {
    if (given.slots) host.slots = given.slots;
    if (!given.user.empty()) host.user = given.user;
    host.port = given.port;
    host.gpus = given.gpus;
  }
  return hosts;
}

std::vector<Host> read_hosts(const Yaml& node) {
  if (node.kind != Yaml::Kind::list) {
    return node.read("a list of hosts, such as [a:4, b:4]", parse_host_list);
  }
  std::vector<Host> entries;
  size_t gpus = 0;
  for (const auto& item : node.items) {
    std::ranges::move(item->kind == Yaml::Kind::map ? read_host_mapping(*item, gpus)
                                                    : item->read("a host", parse_host_entries),
                      std::back_inserter(entries));
    if (entries.size() > kMaxRanks) {
      reject(item->location, ": over the limit of ", kMaxHosts, " hosts");
    }
  }
  std::vector<Host> hosts = prefix_errors(node.location, [&] { return merge_hosts(entries); });
  if (hosts.empty()) reject(node.location, ": the list names no host with a slot");
  return hosts;
}

std::string format_hosts(const std::vector<Host>& hosts) {
  Host current;
  Host unset;
  const Options options = host_options(current);
  const Options defaults = host_options(unset);
  std::string block;
  for (const Host& host : hosts) {
    current = host;
    block += cat("\n  - {", join(format_keys(options, defaults)), '}');
  }
  return block;
}

}  // namespace

Options host_options(Host& host) {
  return {
      {{}, "name", text_value(host.name, ""), "A name, an address, or a range such as gpu[01-04]"},
      {{}, "slots", count_value(host.slots, 0, kMaxRanksPerHost), "How many ranks it takes"},
      {{}, "user", scalar_value(host.user, "", "a user name", "text", parse_user), "For ssh"},
      {{}, "port", port_value(host.port), "The port of ssh, or of its standing agent"},
      {{}, "gpus", field_value(host.gpus, "", "gpus", read_gpus), "Its CUDA_VISIBLE_DEVICES"},
  };
}

OptionValue host_list_value(std::vector<Host>& hosts) {
  return {"LIST", "hosts", [&hosts](const OptionInput& input) { hosts = read_hosts(input.node); },
          [&hosts] { return format_hosts(hosts); }};
}

OptionValue host_file_value(std::vector<Host>& hosts) {
  return {"FILE", "text", [&hosts](const OptionInput& input) {
            // A message about a file starts with its name, as the user typed it.
            hosts = input.source == Source::flag
                        ? read_host_file(input.node.text)
                        : input.node.read("a path", [&](const std::string& path) {
                            return read_host_file(resolve_path(path, input.folder));
                          });
          }};
}

}  // namespace hvd
