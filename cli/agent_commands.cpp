#include "cli/agent_commands.h"

#include <pwd.h>
#include <unistd.h>

#include "config/hosts/host_list.h"
#include "daemon/authority.h"
#include "daemon/daemon.h"
#include "launcher/output/console.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

using Text = const std::string&;

AgentSpec spec_from(const SubcommandArguments& arguments) {
  AgentSpec spec;
  if (arguments.has("--config")) spec = read_agent_file(arguments.values.at("--config"));
  for (const Option& option : agent_options(spec)) {
    for (const std::string& flag : option.flags) {
      if (arguments.has(flag)) option.set(flag, arguments.values.at(flag));
    }
  }
  return spec;
}

Outcome serve(const SubcommandArguments& arguments) {
  console::start();
  run_daemon([arguments] { return spec_from(arguments); }, log_notice);
  return {};
}

std::vector<std::string> host_names(const std::vector<Host>& hosts) {
  std::vector<std::string> names;
  names.reserve(hosts.size());
  for (const Host& host : merge_hosts(hosts)) names.push_back(host.name);
  return names;
}

Outcome issue(const SubcommandArguments& arguments) {
  CredentialsRequest request{.directory = arguments.operand, .renew = arguments.has("--renew")};
  std::vector<Host> hosts;
  arguments.with("--hosts", [&](Text v) { hosts = parse_host_list(v); });
  arguments.with("--hostfile", [&](Text v) { hosts = read_host_file(v); });
  request.hosts = host_names(hosts);
  arguments.with("--aliases", [&](Text v) {
    if (request.hosts.size() != 1) reject("name exactly one host, whose other names these are");
    request.aliases = host_names(parse_host_list(v));
  });
  arguments.with("--users", [&](Text v) { request.users = parse_user_list(v); });
  arguments.with("--days", [&](Text v) { request.days = parse_count(v, 1, 10000); });
  const bool is_new = !has_authority(request.directory);
  if (request.hosts.empty() && request.users.empty() && (is_new || request.renew)) {
    reject(is_new ? cat("there is no authority in ", request.directory, " yet")
                  : "--renew needs names",
           "; give --hosts or --users");
  }
  if (is_new && !arguments.has("--users")) {
    const passwd* self = ::getpwuid(::geteuid());
    request.users = parse_user_list(self != nullptr ? self->pw_name : "user");
  }
  console::write(STDOUT_FILENO, issue_credentials(request));
  return {};
}

}  // namespace

// clang-format off
Subcommand agent_subcommand() {
  static AgentSpec unset;
  Options options = agent_options(unset);
  options.insert(options.begin(), Option{{"--config"}, "", {"FILE"}, "A YAML configuration, which the other options override"});
  return {"agent", "", "Runs a standing agent, which launchers reach with --via agent.", options, serve};
}

Subcommand credentials_subcommand() {
  const Option::Traits hosts{.exclusive_group = "hosts"};
  return {"credentials", "DIR",
          "Makes an authority in DIR unless it has one, issues credentials, and lists them all.",
          {{{"-H", "--hosts"}, "", {"LIST"}, "Hosts, named as launchers will name them, as in gpu[01-08]", "", hosts},
           {{"--hostfile"}, "", {"FILE"}, "The same, from a file", "", hosts},
           {{"--aliases"}, "", {"LIST"}, "Other names and addresses of a single host"},
           {{"--users"}, "", {"LIST"}, "Users", "you, with a new authority"},
           {{"--days"}, "", {"N"}, "How long they are valid", cat(CredentialsRequest().days)},
           {{"--renew"}, "", {}, "Replace the files of those named; the authority always stays"}},
          issue};
}
// clang-format on

}  // namespace hvd
