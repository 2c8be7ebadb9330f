#include "launcher/hosts/version_check.h"

#include <utility>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/hosts/agent_address.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

std::string key_of(const Host& host) {
  return cat(host_key(host), ' ', host.node);
}

}  // namespace

std::string describe_versions(const HostsByVersion& hosts) {
  std::vector<std::string> kinds;
  for (const auto& [version, names] : hosts) {
    kinds.push_back(cat(version.empty() ? "none" : version, " on ", some_of(names)));
  }
  return join(kinds, "; ");
}

bool VersionCheck::ask(const JobSpec& spec, const Host& host) {
  const bool has_others = spec.hosts.size() > 1 || !spec.elastic.discovery_script.empty();
  if (has_warned_ || !has_others || !spec.software.expect.empty()) return false;
  return !answers_.contains(key_of(host)) && awaited_.insert(key_of(host)).second;
}

std::optional<std::string> VersionCheck::answered(const Host& host, Environment versions) {
  if (awaited_.erase(key_of(host)) == 0) return std::nullopt;
  answers_[key_of(host)] = {host.name, std::move(versions)};
  has_news_ = true;
  return compare();
}

std::optional<std::string> VersionCheck::closed(const Host& host, bool is_lost) {
  awaited_.erase(key_of(host));
  std::optional<std::string> warning = compare();
  // It may return with other software.
  if (is_lost) answers_.erase(key_of(host));
  return warning;
}

// A host that lacks a package is no difference: the script either does without it, or says so.
std::optional<std::string> VersionCheck::compare() {
  if (!awaited_.empty() || !std::exchange(has_news_, false)) return std::nullopt;
  std::map<std::string, HostsByVersion> hosts_with;
  for (const auto& [key, answer] : answers_) {
    for (const auto& [name, version] : answer.versions) {
      hosts_with[name][version].push_back(answer.host_name);
    }
  }
  std::vector<std::string> differences;
  for (const auto& [name, by_version] : hosts_with) {
    if (by_version.size() > 1)
      differences.push_back(cat(name, " (", describe_versions(by_version), ')'));
  }
  if (differences.empty()) {
    log_progress(cat("the versions of ", counted(std::ssize(answers_), "host"), " agree"));
    return std::nullopt;
  }
  has_warned_ = true;
  return cat("the hosts differ in ", join(differences, " and "),
             "; install the same versions everywhere, or name what matters in --expect FILE");
}

}  // namespace hvd
