#include "cli/agent_commands.h"

#include <pwd.h>
#include <unistd.h>

#include "common/strings.h"
#include "config/hosts/host_list.h"
#include "daemon/authority.h"
#include "daemon/daemon.h"
#include "launcher/output/console.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

using Text = const std::string&;

AgentSpec spec_from(const Arguments& arguments) {
  AgentSpec spec;
  if (arguments.has("--config")) spec = read_agent_file(arguments.given.at("--config"));
  arguments.with("--listen", [&](Text v) { spec.listen = parse_listen_address(v); });
  arguments.with("--credentials", [&](Text v) { spec.credentials = resolve_path(v); });
  arguments.with("--slots", [&](Text v) { spec.slots = parse_count(v, 1, kMaxRanksPerHost); });
  arguments.with("--gpus", [&](Text v) { spec.gpus = parse_gpu_list(v); });
  arguments.with("--users", [&](Text v) { spec.users = parse_user_list(v); });
  arguments.with("--drain-timeout", [&](Text v) { spec.drain_timeout = parse_duration(v); });
  if (arguments.has("--allow-root")) spec.allow_root = true;
  return spec;
}

Outcome serve(const Arguments& arguments) {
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

Outcome issue(const Arguments& arguments) {
  CredentialsRequest order{.directory = arguments.operand, .renew = arguments.has("--renew")};
  std::vector<Host> hosts;
  if (arguments.has("--hosts") && arguments.has("--hostfile")) {
    reject("give either --hosts or --hostfile, not both");
  }
  arguments.with("--hosts", [&](Text v) { hosts = parse_host_list(v); });
  arguments.with("--hostfile", [&](Text v) { hosts = read_host_file(v); });
  order.hosts = host_names(hosts);
  arguments.with("--aliases", [&](Text v) {
    if (order.hosts.size() != 1) reject("name exactly one host, whose other names these are");
    order.aliases = host_names(parse_host_list(v));
  });
  arguments.with("--users", [&](Text v) { order.users = parse_user_list(v); });
  arguments.with("--days", [&](Text v) { order.days = parse_count(v, 1, 10000); });
  const bool is_new = !has_authority(order.directory);
  if (order.hosts.empty() && order.users.empty() && (is_new || order.renew)) {
    reject(
        is_new ? cat("there is no authority in ", order.directory, " yet") : "--renew needs names",
        "; give --hosts or --users");
  }
  if (is_new && !arguments.has("--users")) {
    const passwd* self = ::getpwuid(::geteuid());
    order.users = parse_user_list(self != nullptr ? self->pw_name : "user");
  }
  console::write(STDOUT_FILENO, issue_credentials(order));
  return {};
}

}  // namespace

// clang-format off
Subcommand agent_subcommand() {
  return {"agent", "", "Runs a standing agent, which launchers reach with --via agent.",
          {{{"--config"}, "FILE", "A YAML configuration, which the other options override"},
           {{"--listen"}, "ADDR", cat("HOST:PORT, or :PORT for every address (default port ", kAgentPort, ')')},
           {{"--credentials"}, "FILE", "This host's file from hvdrun credentials"},
           {{"--slots"}, "N", "Slots to give out (default: one for each GPU, else for each core)"},
           {{"--gpus"}, "LIST", "GPUs to give out, or 'none' (default: all)"},
           {{"--users"}, "LIST", "Who may start jobs (default: every user of the authority)"},
           {{"--drain-timeout"}, "TIME", "After SIGTERM, until jobs are stopped (default: never)"},
           {{"--allow-root"}, "", "Start even as root, and so run every job as root"}},
          serve};
}

Subcommand credentials_subcommand() {
  return {"credentials", "DIR",
          "Makes an authority in DIR unless it has one, issues credentials, and lists them all.",
          {{{"-H", "--hosts"}, "LIST", "Hosts, named as launchers will name them, as in gpu[01-08]"},
           {{"--hostfile"}, "FILE", "The same, from a file"},
           {{"--aliases"}, "LIST", "Other names and addresses of a single host"},
           {{"--users"}, "LIST", "Users (default, with a new authority: you)"},
           {{"--days"}, "N", cat("How long they are valid (default ", CredentialsRequest().days, ')')},
           {{"--renew"}, "", "Replace the files of those named; the authority always stays"}},
          issue};
}
// clang-format on

}  // namespace hvd
