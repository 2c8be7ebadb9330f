// The value of -H, host files, a discovery script's output, and addresses.
#include "common/address.h"
#include "common/strings.h"
#include "common/tcp.h"
#include "config/agent/agent_file.h"
#include "config/hosts/host_list.h"
#include "config/text/text_file.h"
#include "config/text/values.h"
#include "tests/fuzz/hosts.h"

namespace hvd::fuzz {
namespace {

void require_round_trip(const std::vector<Host>& hosts) {
  // The fuzzer would spend its time on long ranges.
  if (hosts.size() > 500) return;
  require_usable(hosts);
  std::string text;
  for (const Host& host : hosts) {
    text += cat(host.name, host.slots ? cat(" slots=", *host.slots) : "",
                host.user.empty() ? "" : " user=", host.user,
                host.port != 0 ? cat(" port=", host.port) : "", '\n');
  }
  require(surely(text, [&] { return parse_discovery_output(text); }) == hosts,
          "these hosts change when they are written and read:\n", text);
}

void list(const std::string& text) {
  const std::vector<Host> hosts = parse_host_list(text);
  require_round_trip(hosts);
  if (hosts.size() > 1 || hosts[0].slots) return;
  // Only an IPv6 address needs brackets before its slots, unless a zone ends it.
  const std::string& name = hosts[0].name;
  const bool bare = !contains(name, ":") || contains(name, "%");
  const std::string counted = bare ? name + ":3" : cat('[', name, "]:3");
  require(surely(counted, [&] { return parse_host_list(counted); }) == std::vector{Host{name, 3}},
          counted, " is misread");
}

void file(const std::string& bytes) {
  const std::vector<Host> hosts = read_host_file(scratch_file("hosts", bytes));
  require_round_trip(hosts);
  if (hosts.size() > 500) return;
  const std::string dos = "\xef\xbb\xbf" + join(split(normalise_text(bytes), '\n'), "\r\n");
  require(surely(dos, [&] { return parse_host_file(normalise_text(dos), "hosts"); }) == hosts,
          "the file means something else when Windows saves it");
}

void discovery(const std::string& text) {
  const std::vector<Host> hosts = parse_discovery_output(text);
  require_round_trip(hosts);
  if (hosts.size() > 500) return;
  require(surely(text, [&] { return parse_discovery_output(cat(text, '\n', text)); }) == hosts,
          "repeating the output changes its meaning");
}

void address(const std::string& text) {
  const ListenAddress listen = parse_listen_address(up_to_nul(text));
  require(listen.port >= 0 && listen.port <= 65535, "the port ", listen.port);
  const auto ip = IpAddress::parse(listen.host);
  require(!ip || IpAddress::parse(ip->text()) == ip, listen.host, " changes when it is written");
}

void interfaces(const std::string& text) {
  const std::vector<std::string> patterns = parse_interfaces(up_to_nul(text));
  require(surely(text, [&] { return parse_interfaces(join(patterns, ",")); }) == patterns,
          "the interfaces change when they are written and read");
  for (const std::string& pattern : patterns) {
    const auto network = IpAddress::parse(pattern.substr(0, pattern.find('/')));
    const InterfaceAddress own{network ? "eth0" : pattern, network.value_or(IpAddress())};
    require(is_allowed({pattern}, own), pattern, " does not match itself");
  }
}

}  // namespace

Forms forms() {
  return {{"list", list},
          {"file", file},
          {"discovery", discovery},
          {"address", address},
          {"interfaces", interfaces}};
}

}  // namespace hvd::fuzz
