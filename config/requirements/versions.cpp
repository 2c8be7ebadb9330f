#include "config/requirements/versions.h"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "common/strings.h"
#include "config/text/values.h"

namespace hvd {
namespace {

// 1.0.dev1 < 1.0a1 < 1.0rc1 < 1.0 < 1.0.post1
enum class ReleasePhase { development, pre_release, release, post_release };

struct Version {
  using Suffix = std::tuple<ReleasePhase, std::string, int64_t>;

  int64_t epoch = 0;
  std::vector<int64_t> release;
  std::vector<Suffix> suffixes;
};

// Returns the runs of digits and of letters.
std::vector<std::string> tokens_of(std::string_view text) {
  std::string spaced;
  for (const unsigned char c : text) {
    const bool starts_run =
        !spaced.empty() && (std::isdigit(c) != 0) != all_digits({&spaced.back(), 1});
    if (starts_run) spaced += ' ';
    spaced += std::isalnum(c) != 0 ? static_cast<char>(c) : ' ';
  }
  return split_words(spaced);
}

Version parse_version(const std::string& original) {
  static const std::map<std::string, std::string> synonyms{
      {"alpha", "a"}, {"beta", "b"}, {"pre", "rc"}, {"preview", "rc"}, {"rev", "post"}};
  std::string text = lower_case(original.substr(0, original.find('+')));
  if (text.starts_with('v')) text.erase(0, 1);
  Version version;
  if (const size_t mark = text.find('!'); mark != std::string::npos) {
    version.epoch = parse_integer(text.substr(0, mark)).value_or(0);
    text.erase(0, mark + 1);
  }
  bool numbered = true;
  for (const std::string& token : tokens_of(text)) {
    const auto number = parse_integer(token);
    if (!number) {
      const std::string word = synonyms.contains(token) ? synonyms.at(token) : token;
      const ReleasePhase phase = word == "dev"    ? ReleasePhase::development
                                 : word == "post" ? ReleasePhase::post_release
                                                  : ReleasePhase::pre_release;
      version.suffixes.emplace_back(phase, word, 0);
      numbered = false;
    } else if (version.suffixes.empty()) {
      version.release.push_back(*number);
    } else if (!std::exchange(numbered, true)) {
      std::get<2>(version.suffixes.back()) = *number;
    } else {
      version.suffixes.emplace_back(ReleasePhase::post_release, "", *number);
    }
  }
  return version;
}

// 1.2.3 and 1.2rc1 begin with 1.2, but 1.20 does not.
bool begins_with(const std::string& text, const std::string& start) {
  Version version = parse_version(text);
  Version prefix = parse_version(start);
  if (!prefix.suffixes.empty()) return text.starts_with(start);
  version.release.resize(prefix.release.size());
  return version.epoch == prefix.epoch && version.release == prefix.release;
}

bool equals(const std::string& version, const std::string& wanted) {
  if (wanted == "*") return true;
  if (wanted.ends_with(".*")) return begins_with(version, wanted.substr(0, wanted.size() - 2));
  if (contains(wanted, "*")) return ::fnmatch(wanted.c_str(), version.c_str(), 0) == 0;
  const size_t plus = wanted.find('+');
  return std::is_eq(compare_versions(version, wanted)) &&
         (plus == std::string::npos ||
          lower_case(version).ends_with(lower_case(wanted.substr(plus))));
}

bool satisfies_clause(const std::string& version, const std::string& clause) {
  const std::string relation = clause.substr(0, clause.find_first_not_of("=!<>~"));
  const std::string wanted(trim(clause.substr(relation.size())));
  const auto order = compare_versions(version, wanted);
  if (!wanted.empty() && wanted.find_first_of(" =<>~") == std::string::npos) {
    if (relation.empty() || relation == "==") return equals(version, wanted);
    if (relation == "=") return equals(version, contains(wanted, "*") ? wanted : wanted + ".*");
    if (relation == "===") return version == wanted;
    if (relation == "!=") return !equals(version, wanted);
    if (relation == "<") return std::is_lt(order);
    if (relation == "<=") return std::is_lteq(order);
    if (relation == ">") return std::is_gt(order);
    if (relation == ">=") return std::is_gteq(order);
    if (std::vector<int64_t> series = parse_version(wanted).release;
        relation == "~=" && series.size() > 1) {
      series.pop_back();
      return std::is_gteq(order) && begins_with(version, join(series, "."));
    }
  }
  reject(in_quotes(clause), " is not a version specifier, such as ==1.2 or >=1.2,<2");
}

}  // namespace

std::strong_ordering compare_versions(const std::string& a, const std::string& b) {
  Version versions[] = {parse_version(a), parse_version(b)};
  const size_t numbers = std::max(versions[0].release.size(), versions[1].release.size());
  for (Version& version : versions) {
    version.release.resize(numbers);
    version.suffixes.emplace_back(ReleasePhase::release, "", 0);
  }
  const auto key = [](const Version& v) { return std::tie(v.epoch, v.release, v.suffixes); };
  return key(versions[0]) <=> key(versions[1]);
}

// This function never stops early, so that one call finds any mistake in the specifier.
bool satisfies(const std::string& version, const std::string& specifier) {
  bool any = false;
  for (const std::string& alternative : split(specifier, '|')) {
    bool all = true;
    for (const std::string& clause : split_list(alternative))
      all &= satisfies_clause(version, clause);
    any |= all;
  }
  return any;
}

}  // namespace hvd
