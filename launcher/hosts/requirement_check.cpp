#include "launcher/hosts/requirement_check.h"

#include <map>

#include "common/strings.h"
#include "common/text.h"
#include "config/text/values.h"
#include "launcher/output/log.h"
#include "launcher/policy/outcome.h"
#include "proto/variables.h"

namespace hvd {

std::optional<Requirements> read_required_packages(const JobSpec& spec) {
  if (spec.software.expect.empty()) return std::nullopt;
  Requirements requirements = read_requirements(spec.software.expect);
  if (requirements.all.empty()) {
    reject(spec.software.expect, " names no package, so there is nothing to expect; list the ",
           "packages, as `pip freeze` does, or leave the file out");
  }
  if (!requirements.unchecked.empty()) {
    log_notice("not checked, because they name no package: " + some_of(requirements.unchecked));
  }
  return requirements;
}

Installed installed_on(const pb::Prepared& report) {
  Installed installed{.markers = with_variables(report.markers())};
  // Of two copies, Python imports the first.
  const auto add = [](const auto& packages, auto& to) {
    for (const pb::Package& package : packages) {
      to.try_emplace(canonical_name(package.name()), package.version(), package.build());
    }
  };
  add(report.conda_packages(), installed.conda);
  add(report.python_packages(), installed.python);
  return installed;
}

void enforce_requirements(const Requirements& requirements, const JobSpec& spec,
                          const HostPool& pool) {
  std::map<Difference, std::vector<std::string>> hosts_with;
  for (int host = 0; host < pool.size(); ++host) {
    for (const Difference& one : find_differences(requirements, installed_on(pool.report(host)))) {
      hosts_with[one].push_back(spec.hosts[host].name);
    }
  }
  if (hosts_with.empty()) return;
  std::vector<std::vector<std::string>> rows{{"", "PACKAGE", "EXPECTED", "FOUND", "HOSTS"}};
  for (const auto& [difference, hosts] : hosts_with) {
    rows.push_back({"", difference.package, difference.expected, difference.found, some_of(hosts)});
  }
  throw LaunchError({.status = kLauncherStatus,
                     .report = cat("the software differs from ", spec.software.expect,
                                   "; install what it lists, or update the file:\n  ",
                                   trim(format_table(rows)))});
}

}  // namespace hvd
