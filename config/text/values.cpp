#include "config/text/values.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <utility>

#include "common/address.h"
#include "common/strings.h"

namespace hvd {
namespace {

// The shell's $PWD keeps the symbolic links, which are more often the same on every host.
std::filesystem::path current_directory() {
  const char* logical = std::getenv("PWD");
  std::error_code ignored;
  if (logical != nullptr && logical[0] == '/' &&
      std::filesystem::equivalent(logical, ".", ignored)) {
    return logical;
  }
  std::filesystem::path physical = std::filesystem::current_path(ignored);
  if (physical.empty()) reject("the current directory no longer exists");
  return physical;
}

}  // namespace

int parse_count(const std::string& text, int min, int max) {
  const auto value = parse_integer(trim(text));
  if (!value || *value < min || *value > max) {
    reject("expected a whole number from ", min, " to ", max, ", not ", in_quotes(text));
  }
  return static_cast<int>(*value);
}

int parse_port(const std::string& text) {
  return parse_count(text, 1, 65535);
}

std::optional<int> parse_np(const std::string& text) {
  if (text == "auto") return std::nullopt;
  return parse_count(text, 1, kMaxRanks);
}

double parse_duration(const std::string& text) {
  static const std::map<std::string, double> units{
      {"", 1}, {"ms", 0.001}, {"s", 1}, {"m", 60}, {"h", 3600}};
  constexpr double kYear = 365 * 24 * 3600;
  const size_t end = text.find_last_of("0123456789.") + 1;
  const auto number = parse_real(text.substr(0, end));
  const auto unit = units.find(std::string(trim(text.substr(end))));
  if (!number || unit == units.end() || *number < 0 || *number * unit->second > kYear) {
    reject("expected seconds, or a duration such as 90s, 5m or 2h, not ", in_quotes(text));
  }
  return *number * unit->second;
}

double parse_timeout(const std::string& text) {
  const double seconds = parse_duration(text);
  if (seconds < kMinTimeout) reject("a timeout must be ", kMinTimeout, " s or more");
  return seconds;
}

JobSpec::Elastic::Cooldown parse_cooldown(const std::vector<std::string>& texts) {
  if (texts.size() != 2) reject("expected the shortest and the longest time, such as 10 and 100");
  const JobSpec::Elastic::Cooldown range{parse_duration(texts[0]), parse_duration(texts[1])};
  if (range.shortest < 1 || range.longest > 3600 || range.shortest > range.longest) {
    reject("expected a rising range within 1 to 3600 s, not ", join(texts, " to "));
  }
  return range;
}

PortRange parse_port_range(const std::string& text) {
  const auto ends = split(text, contains(text, ":") ? ':' : '-');
  const PortRange range{parse_port(ends.front()), parse_port(ends.back())};
  if (ends.size() > 2 || range.first > range.last) {
    reject("expected a range of ports such as 20000-20100, not ", in_quotes(text));
  }
  return range;
}

std::vector<int> parse_ranks(const std::string& text) {
  std::vector<std::pair<int, int>> ranges;
  for (const std::string& item : split_list(text)) {
    const std::vector<std::string> ends = split(item, '-');
    const int64_t first = parse_integer(trim(ends.front())).value_or(-1);
    const int64_t last = parse_integer(trim(ends.back())).value_or(-1);
    if (ends.size() > 2 || first < 0 || last < first || last >= kMaxRanks) {
      reject("expected ranks such as 0 or 0,4-7, not ", in_quotes(item));
    }
    ranges.emplace_back(first, last);
  }
  if (ranges.empty()) reject("expected at least one rank, such as 0 or 0,4-7");
  std::ranges::sort(ranges);
  std::vector<int> ranks;
  int rank = 0;
  for (const auto& [first, last] : ranges) {
    for (rank = std::max(rank, first); rank <= last; ++rank) ranks.push_back(rank);
  }
  return ranks;
}

std::vector<std::string> parse_interfaces(const std::string& text) {
  std::vector<std::string> items = split_list(text);
  for (const std::string& item : items) {
    const auto parts = split(item, '/');
    const auto address = IpAddress::parse(parts[0]);
    const int64_t bits = parse_integer(parts.back()).value_or(-1);
    const bool is_cidr =
        parts.size() == 2 && address && bits >= 0 && bits <= (address->is_v4() ? 32 : 128);
    if (!is_cidr && (parts.size() > 1 || split_words(item).size() > 1)) {
      reject("expected an interface such as ib0, or a network such as 10.1.0.0/16, not ",
             in_quotes(item));
    }
  }
  for (std::string& item : items) {
    if (const auto address = IpAddress::parse(item)) item += address->is_v4() ? "/32" : "/128";
  }
  return items;
}

std::vector<std::string> via_names() {
  std::vector<std::string> names;
  names.reserve(kViaNames.size());
  for (const auto& [name, via] : kViaNames) names.emplace_back(name);
  return names;
}

Via parse_via(const std::string& text) {
  for (const auto& [name, via] : kViaNames) {
    if (name == text) return via;
  }
  reject("expected one of ", join(via_names()), ", not ", in_quotes(text));
}

std::string format_value(Via via) {
  const auto* found =
      std::ranges::find(kViaNames, via, [](const auto& entry) { return entry.second; });
  return found == kViaNames.end() ? "" : found->first;
}

std::string format_value(PortRange range) {
  return cat(range.first, '-', range.last);
}

std::string format_value(JobSpec::Elastic::Cooldown range) {
  return cat('[', range.shortest, ", ", range.longest, ']');
}

std::string format_value(const std::vector<int>& ranks) {
  return cat('"', join(ranks, ","), '"');
}

void check_gpu_name(const std::string& name) {
  constexpr size_t kMaxLength = 64;
  const bool is_uuid = (name.starts_with("GPU-") || name.starts_with("MIG-")) &&
                       name.find_first_of(", ") == std::string::npos;
  if ((all_digits(name) || is_uuid) && name.size() <= kMaxLength) return;
  reject("expected a GPU's number or UUID, not ", in_quotes(name));
}

void check_variable_name(const std::string& name) {
  if (name.empty() || contains(name, "=")) reject(in_quotes(name), " cannot name a variable");
}

std::string resolve_path(const std::string& path, const std::string& base) {
  if (path.empty()) reject("expected a path, not an empty text");
  const char* home = std::getenv("HOME");
  std::filesystem::path full = path;
  if (home != nullptr && (path == "~" || path.starts_with("~/"))) full = home + path.substr(1);
  if (full.is_relative()) full = (base.empty() ? current_directory().native() : base) / full;
  // ".." stays: what it means depends on symbolic links.
  std::filesystem::path plain;
  for (const auto& part : full) {
    if (part != "." && !part.empty()) plain /= part;
  }
  return plain;
}

std::string resolve_name_or_path(const std::string& text, const std::string& base) {
  return text.empty() || contains(text, "/") || text[0] == '.' ? resolve_path(text, base) : text;
}

std::string resolve_script(const std::string& text, const std::string& base) {
  if (trim(text).empty()) reject("expected a script or a command, not nothing");
  std::error_code ignored;
  std::string path = resolve_path(text, base);
  if (std::filesystem::is_regular_file(path, ignored)) return path;
  const bool is_relative = text.starts_with("./") || text.starts_with("../");
  return is_relative ? cat(shell_quote(resolve_path(".", base)), '/', text) : text;
}

}  // namespace hvd
