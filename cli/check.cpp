#include "cli/check.h"

#include <algorithm>
#include <map>

#include "common/error.h"
#include "common/strings.h"
#include "launcher/history/json.h"
#include "launcher/hosts/burn_in.h"
#include "launcher/hosts/host_pool.h"
#include "launcher/hosts/requirement_check.h"
#include "launcher/hosts/route_finder.h"
#include "launcher/hosts/version_check.h"
#include "launcher/policy/placement.h"
#include "proto/variables.h"

namespace hvd {
namespace {

// Beyond this many hosts, each probes only the ones that follow it.
constexpr size_t kMaxTargets = 32;

// Each fact about a host has a key in JSON and a label in the table.
constexpr std::pair<const char*, const char*> kFacts[] = {{"hvdrun", "hvdrun"},
                                                          {"program", "program"},
                                                          {"directory", "directory"},
                                                          {"python", "Python"},
                                                          {"frameworks", "frameworks"},
                                                          {"driver", "GPU driver"},
                                                          {"nccl", "NCCL"},
                                                          {"gpus", "GPUs"},
                                                          {"ranks", "ranks"},
                                                          {"cores", "cores"},
                                                          {"memory", "memory"},
                                                          {"shared_memory", "free in /dev/shm"},
                                                          {"open_files", "open files"},
                                                          {"locked_memory", "locked memory"}};

struct Problem {
  bool fatal;
  std::string text;
  std::string fix;
  std::vector<std::string> hosts;
};

struct Route {
  std::string from;
  std::string to;
  std::vector<std::string> addresses;
};

struct Report {
  std::vector<std::string> names;
  std::vector<Environment> facts;  // By host. Empty for one that was not reached.
  std::vector<Route> routes;
  std::vector<BurnIn::Measurement> measurements;
  std::vector<Problem> problems;
  std::map<std::pair<std::string, std::string>, size_t> problem_index;  // By text and fix.

  void add(bool fatal, const std::string& text, const std::string& fix, const std::string& host) {
    const auto [entry, is_new] = problem_index.try_emplace({text, fix}, problems.size());
    if (is_new) problems.push_back({fatal, text, fix});
    if (!host.empty()) problems[entry->second].hosts.push_back(host);
  }
  [[nodiscard]] std::vector<std::string> names_of(const std::vector<int>& hosts) const {
    std::vector<std::string> found(hosts.size());
    std::ranges::transform(hosts, found.begin(), [this](int host) { return names[host]; });
    return found;
  }
  [[nodiscard]] bool passed() const { return std::ranges::none_of(problems, &Problem::fatal); }
};

Environment facts_of(const pb::Prepared& prepared) {
  Environment facts = with_variables(prepared.facts());
  facts["program"] = prepared.program();
  facts["directory"] = prepared.directory();
  facts["gpus"] = cat(prepared.gpus());
  const Installed installed = installed_on(prepared);
  std::vector<std::string> frameworks;
  for (const char* name : {"torch", "tensorflow", "tensorflow-cpu", "keras", "jax", "numpy"}) {
    const auto found = installed.python.find(name);
    if (found != installed.python.end())
      frameworks.push_back(cat(name, ' ', found->second.version));
  }
  facts["frameworks"] = join(frameworks);
  return facts;
}

void add_hosts(const HostPool& pool, const JobSpec& spec, const RequirementCheck& requirements,
               Report& report) {
  for (int host = 0; host < pool.size(); ++host) {
    const pb::Prepared& prepared = pool.report(host);
    const std::string& name = report.names.emplace_back(spec.hosts[host].name);
    report.facts.push_back(pool.connected(host) ? facts_of(prepared) : Environment());
    for (const HostError& error : pool.errors(host)) {
      report.add(error.status != 0, error.text, error.fix, name);
    }
    const Installed installed = installed_on(prepared);
    if (installed.python.contains("horovod")) {
      report.add(true, "Horovod is installed beside hvdrun, and they share files",
                 "pip uninstall horovod hvdrun, then install hvdrun again", name);
    }
    if (prepared.facts().empty()) continue;
    for (const auto& [package, wanted, found] : requirements.differences(prepared)) {
      report.add(true, cat(package, " is ", found, ", but ", wanted, " is expected"),
                 "install that, or update " + spec.software.expect, name);
    }
  }
}

void add_placement(const HostPool& pool, const JobSpec& spec, Report& report) {
  const std::vector<int> gpus = pool.gpus();
  try {
    const Placement placement = place(spec, gpus);
    if (!placement.warning.empty())
      report.add(false, placement.warning, "add slots, or lower -np", "");
    for (int host = 0; host < pool.size(); ++host) {
      if (!pool.connected(host)) continue;
      const auto ranks = std::ssize(placement.ranks_on[host]);
      report.facts[host]["ranks"] = cat(ranks);
      if (gpus[host] == 0 || ranks <= gpus[host]) continue;
      report.add(false, "there are more ranks than GPUs, and NCCL cannot share one",
                 "give the host one slot for each GPU", report.names[host]);
    }
  } catch (const Error& error) {
    report.add(true, error.what(), "change -np or the hosts", "");
  }
}

void add_mismatches(Report& report) {
  for (const std::string fact : {"python", "frameworks", "nccl"}) {
    HostsByVersion hosts_with;
    for (size_t host = 0; host < report.names.size(); ++host) {
      if (report.facts[host].empty()) continue;
      hosts_with[value_of(report.facts[host], fact)].push_back(report.names[host]);
    }
    if (hosts_with.size() < 2) continue;
    report.add(false, cat("the hosts differ in ", fact, ": ", describe_versions(hosts_with)),
               "install the same versions everywhere", "");
  }
}

void add_routes(HostPool& pool, Report& report) {
  std::vector<int> listening;
  for (int host = 0; host < pool.size(); ++host) {
    if (pool.connected(host) && pool.report(host).has_listener()) listening.push_back(host);
  }
  std::vector<std::vector<int>> targets(pool.size());
  for (size_t i = 0; i < listening.size(); ++i) {
    for (size_t step = 1; step < listening.size() && step <= kMaxTargets; ++step) {
      const int target = listening[(i + step) % listening.size()];
      if (pool.is_local(listening[i]) && pool.is_local(target)) continue;
      targets[listening[i]].push_back(target);
    }
    std::ranges::sort(targets[listening[i]]);
  }
  std::vector<pb::Probed> results(pool.size());
  for (const int host : listening) {
    if (targets[host].empty()) continue;
    pool.probe(host, targets[host],
               [&, host](const pb::Probed& answer) { results[host] = answer; });
  }
  pool.wait();
  for (const int host : listening) {
    if (!pool.connected(host)) {
      report.add(true, "its agent was lost", "check that the host stays up", report.names[host]);
    }
    for (int i = 0; i < results[host].targets_size(); ++i) {
      const pb::Listener& listener = pool.report(targets[host][i]).listener();
      Route route{report.names[host], report.names[targets[host][i]]};
      for (const int address : results[host].targets(i).addresses()) {
        route.addresses.push_back(listener.addresses(address).ip());
      }
      std::ranges::sort(route.addresses);
      const HostError error = no_route("it", route.to, listener);
      if (route.addresses.empty()) report.add(true, error.text, error.fix, route.from);
      report.routes.push_back(std::move(route));
    }
  }
}

void add_burn_in(EventLoop& loop, HostPool& pool, const JobSpec& spec, Report& report) {
  std::map<int, BurnIn::Role> members;
  for (int host = 0; host < pool.size(); ++host) {
    // A host has no facts if its environment could not be activated.
    if (pool.connected(host) && !pool.report(host).facts().empty()) {
      members[host] = BurnIn::Role::candidate;
    }
  }
  BurnIn::History history;
  std::optional<BurnIn::Report> result;
  const BurnIn burn_in(loop, spec, pool, history, members,
                       [&](BurnIn::Report made) { result = std::move(made); });
  loop.run_until([&] { return result.has_value(); });
  report.measurements = result.value().measurements;
  for (const auto& [hosts, error, is_fatal] : result.value().findings) {
    for (const int host : hosts) report.add(is_fatal, error.text, error.fix, report.names[host]);
  }
  for (const auto& [host, role] : members) {
    if (pool.connected(host)) continue;
    report.add(true, "its agent was lost in the burn-in", "check that the host stays up under load",
               report.names[host]);
  }
}

std::string as_text(const Report& report) {
  std::string text;
  for (size_t host = 0; host < report.names.size(); ++host) {
    const Environment& facts = report.facts[host];
    std::vector<std::vector<std::string>> rows{{"", "reachable", facts.empty() ? "NO" : "yes"}};
    for (const auto& [key, label] : kFacts) {
      const std::string value = value_of(facts, key);
      if (!facts.empty()) rows.push_back({"", label, value.empty() ? "-" : value});
    }
    text += cat(report.names[host], '\n', format_table(rows), '\n');
  }
  std::vector<std::vector<std::string>> rows;
  rows.reserve(report.routes.size());
  for (const auto& [from, to, addresses] : report.routes) {
    rows.push_back({"", from, "->", to, addresses.empty() ? "NO" : join(addresses)});
  }
  if (!rows.empty()) text += cat("Connections\n", format_table(rows), '\n');
  rows.clear();
  for (const auto& [hosts, test, device, rate, unit] : report.measurements) {
    rows.push_back(
        {"", test, join(report.names_of(hosts)), cat(format_rate(rate), ' ', unit), device});
  }
  if (!rows.empty()) text += cat("Burn-in\n", format_table(rows), '\n');
  for (const auto& [fatal, what, fix, hosts] : report.problems) {
    text +=
        cat(fatal ? "error: " : "warning: ", some_of(hosts), hosts.empty() ? "" : ": ", what, '\n');
    if (!fix.empty()) text += cat("  fix: ", fix, '\n');
  }
  return text + (report.passed() ? "The job can start.\n" : "The job cannot start.\n");
}

std::string as_json(const Report& report) {
  Json hosts = Json::array();
  for (size_t host = 0; host < report.names.size(); ++host) {
    Json item{{"name", report.names[host]}, {"reachable", !report.facts[host].empty()}};
    for (const auto& [key, label] : kFacts) {
      const std::string value = value_of(report.facts[host], key);
      const std::optional<int64_t> number = parse_integer(value);
      item[key] = number ? Json(*number) : or_null(value);
    }
    hosts.push_back(item);
  }
  Json routes = Json::array();
  for (const auto& [from, to, addresses] : report.routes) {
    routes.push_back({{"from", from}, {"to", to}, {"addresses", addresses}});
  }
  Json measurements = Json::array();
  for (const auto& [tested, test, device, rate, unit] : report.measurements) {
    measurements.push_back({{"test", test},
                            {"hosts", report.names_of(tested)},
                            {"device", device},
                            {"rate", rate},
                            {"unit", unit}});
  }
  Json problems = Json::array();
  for (const auto& [fatal, text, fix, names] : report.problems) {
    problems.push_back({{"severity", fatal ? "error" : "warning"},
                        {"hosts", names},
                        {"text", text},
                        {"fix", fix}});
  }
  return format_json({{"version", 1},
                      {"ok", report.passed()},
                      {"hosts", hosts},
                      {"connections", routes},
                      {"burn_in", measurements},
                      {"problems", problems}});
}

}  // namespace

CheckResult check_job(EventLoop& loop, const JobSpec& spec, bool json) {
  const RequirementCheck requirements(spec);
  HostPool pool(loop);
  pb::Prepare extras;
  extras.set_inspect(true);
  pool.add(0, spec, extras);
  pool.wait();
  Report report;
  add_hosts(pool, spec, requirements, report);
  add_placement(pool, spec, report);
  add_mismatches(report);
  add_routes(pool, report);
  if (spec.burn_in.enabled) add_burn_in(loop, pool, spec, report);
  pool.close();
  return {report.passed(), json ? as_json(report) : as_text(report)};
}

}  // namespace hvd
