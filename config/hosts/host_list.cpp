#include "config/hosts/host_list.h"

#include <algorithm>
#include <cctype>
#include <set>
#include <tuple>

#include "common/address.h"
#include "common/strings.h"
#include "config/text/text_file.h"
#include "config/text/values.h"

namespace hvd {
namespace {

constexpr size_t kMaxNameLength = 255;
constexpr std::string_view kLineForms =
    "a line is 'NAME', 'NAME slots=N', 'NAME:N' or 'NAME N', and a comment starts with #";

bool is_plain_name(const std::string& name, std::string_view extra = "") {
  const auto allowed = [&](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '.' || c == '-' ||
           extra.find(c) != std::string_view::npos;
  };
  return !name.empty() && name.size() <= kMaxNameLength && name[0] != '-' &&
         std::ranges::all_of(name, allowed);
}

// An IPv6 zone has no colon, so one after it starts the number of slots.
bool is_ipv6(const std::string& text) {
  const size_t zone = text.find('%');
  return contains(text, ":") && text.size() <= kMaxNameLength &&
         is_plain_name(text.substr(0, zone), ":") && IpAddress::parse(text.substr(0, zone)) &&
         (zone == std::string::npos || is_plain_name(text.substr(zone + 1)));
}

void check_count(size_t count, size_t max) {
  if (count > max) reject("the list has more than ", max, " entries, which is the limit");
}

// Splits at the commas that are outside brackets.
std::vector<std::string> split_entries(std::string_view list) {
  std::vector<std::string> entries(1);
  bool in_brackets = false;
  for (const char c : list) {
    if (c == '[' || c == ']') in_brackets = c == '[';
    if (c == ',' && !in_brackets) {
      entries.emplace_back();
    } else {
      entries.back() += c;
    }
  }
  for (std::string& entry : entries) entry = std::string(trim(entry));
  std::erase(entries, "");
  return entries;
}

// Expands "08-10,12" to 08, 09, 10, 12.
std::vector<std::string> expand_numbers(std::string_view ranges) {
  std::vector<std::string> numbers;
  for (const std::string& range : split(ranges, ',')) {
    const auto ends = split(range, '-');
    const auto first = parse_integer(ends.front());
    const auto last = parse_integer(ends.back());
    if (ends.size() > 2 || !std::ranges::all_of(ends, all_digits) || !first || !last ||
        *first > *last || range.size() > 31) {
      reject("expected a range such as [01-08,12], not ", in_quotes(cat('[', ranges, ']')));
    }
    check_count(numbers.size() + static_cast<size_t>(*last - *first) + 1, kMaxHosts);
    for (int64_t offset = 0; offset <= *last - *first; ++offset) {
      std::string digits = cat(*first + offset);
      if (digits.size() < ends[0].size()) digits.insert(0, ends[0].size() - digits.size(), '0');
      numbers.push_back(std::move(digits));
    }
  }
  return numbers;
}

std::vector<std::string> expand_name(const std::string& pattern) {
  const auto check = [&](bool good) {
    if (good) return;
    reject(in_quotes(pattern), " is not a host name, which has letters, digits, '.', '_' and '-'",
           ", and does not start with '-'");
  };
  std::vector<std::string> names{""};
  std::string_view rest = pattern;
  for (size_t open = 0; (open = rest.find('[')) != std::string_view::npos;) {
    const size_t close = rest.find(']', open);
    check(close != std::string_view::npos && names[0].size() + open < kMaxNameLength);
    const auto numbers = expand_numbers(rest.substr(open + 1, close - open - 1));
    check_count(names.size() * numbers.size(), kMaxHosts);
    std::vector<std::string> longer;
    for (const std::string& name : names) {
      for (const std::string& number : numbers) {
        longer.push_back(cat(name, rest.substr(0, open), number));
      }
    }
    names = std::move(longer);
    rest.remove_prefix(close + 1);
  }
  for (std::string& name : names) check(is_plain_name(name += rest));
  return names;
}

int parse_slots(const std::string& text) {
  return prefix_errors("the number of slots",
                       [&] { return parse_count(text, 0, kMaxRanksPerHost); });
}

std::vector<Host> parse_entry(std::string entry) {
  Host host;
  if (const size_t at = entry.rfind('@'); at != std::string::npos) {
    host.user = entry.substr(0, at);
    check_user_name(host.user);
    entry.erase(0, at + 1);
  }
  const size_t colon = entry.rfind(':');
  if (colon != std::string::npos && !is_ipv6(entry) && !entry.ends_with(']')) {
    host.slots = parse_slots(entry.substr(colon + 1));
    entry.erase(colon);
  }
  if (entry.starts_with('[') && entry.ends_with(']') && contains(entry, ":")) {
    entry = entry.substr(1, entry.size() - 2);
  }
  std::vector<Host> hosts;
  for (std::string& name : is_ipv6(entry) ? std::vector{entry} : expand_name(entry)) {
    host.name = std::move(name);
    hosts.push_back(host);
  }
  return hosts;
}

// Returns the words of a line, with "slots = 4" as one.
std::vector<std::string> words_of_line(std::string line) {
  line.erase(std::min(line.size(), line.find('#')));
  // Text that is pasted from a web page has no-break spaces.
  for (size_t at = 0; (at = line.find("\xc2\xa0", at)) != std::string::npos;) {
    line.replace(at, 2, "  ");
  }
  std::vector<std::string> words;
  for (std::string& word : split_words(line)) {
    if (!words.empty() && (word.starts_with('=') || words.back().ends_with('='))) {
      words.back() += word;
    } else {
      words.push_back(std::move(word));
    }
  }
  return words;
}

void apply_fields(const std::vector<std::string>& words, Host& host) {
  const auto set_slots = [&](const std::string& text) {
    if (host.slots) reject("the number of slots is given twice");
    host.slots = parse_slots(text);
  };
  std::optional<int> max_slots;
  for (size_t i = 1; i < words.size(); ++i) {
    const size_t equals = words[i].find('=');
    const std::string key = lower_case(words[i].substr(0, equals));
    const std::string value = words[i].substr(equals + 1);
    if (i == 1 && all_digits(key) && equals == std::string::npos) {
      set_slots(key);
      if (words.size() > 2 && contains(words[2], "@")) return;  // SGE's queue and processors.
    } else if (equals == std::string::npos) {
      reject("unexpected ", in_quotes(words[i]));
    } else if (key == "slots" || key == "cpu" || key == "count") {
      set_slots(value);
    } else if (key == "max_slots" || key == "max-slots") {
      max_slots = parse_slots(value);
    } else if (key == "port") {
      host.port = parse_port(value);
    } else if (key == "user" || key == "username") {
      check_user_name(host.user = value);
    } else {
      reject("unknown field ", in_quotes(key));
    }
  }
  if (!host.slots) host.slots = max_slots;
}

std::vector<Host> parse_lines(std::string_view text, const std::string& source, bool skip_repeats) {
  std::vector<Host> entries;
  std::set<std::vector<std::string>> seen;
  int number = 0;
  for (const std::string& line : split(text, '\n')) {
    ++number;
    const auto words = words_of_line(line);
    if (words.empty() || (skip_repeats && !seen.insert(words).second)) continue;
    try {
      for (Host& host : parse_host_entries(words[0])) {
        apply_fields(words, host);
        entries.push_back(std::move(host));
      }
    } catch (const Error& error) {
      reject(source, ':', number, ": ", error.what(), "; ", kLineForms);
    }
    prefix_errors(source, [&] { check_count(entries.size(), kMaxRanks); });
  }
  return prefix_errors(source, [&] { return merge_hosts(entries); });
}

}  // namespace

std::vector<std::string> expand_names(std::string_view list) {
  std::vector<std::string> names;
  for (Host& host : parse_host_entries(list)) names.push_back(std::move(host.name));
  return names;
}

std::vector<Host> parse_host_entries(std::string_view list) {
  std::vector<Host> entries;
  for (const std::string& entry : split_entries(list)) {
    if (split_words(entry).size() > 1) {
      reject(in_quotes(entry), " holds a blank; put commas between hosts, as in a:4,b:4");
    }
    for (Host& host : parse_entry(entry)) entries.push_back(std::move(host));
    check_count(entries.size(), kMaxHosts);
  }
  return entries;
}

std::vector<Host> merge_hosts(const std::vector<Host>& entries) {
  std::map<std::tuple<std::string, std::string, int>, size_t> index;
  for (const Host& entry : entries) {
    index.try_emplace({entry.name, entry.user, entry.port}, index.size());
    check_count(index.size(), kMaxHosts);
  }
  const bool repeats = index.size() < entries.size();
  std::vector<Host> hosts;
  for (const Host& entry : entries) {
    const size_t at = index.at({entry.name, entry.user, entry.port});
    if (at == hosts.size()) {
      hosts.push_back(entry);
      if (repeats) hosts[at].slots = 0;
    }
    if (!repeats) continue;
    if (entry.gpus != hosts[at].gpus) reject(entry.name, " is listed twice, with different gpus");
    *hosts[at].slots += entry.slots.value_or(1);
    if (hosts[at].slots > kMaxRanksPerHost) {
      reject(entry.name, " has more than ", kMaxRanksPerHost, " slots, which is the limit");
    }
  }
  std::erase_if(hosts, [](const Host& host) { return host.slots == 0; });
  return hosts;
}

std::vector<Host> parse_host_list(std::string_view list) {
  std::vector<Host> hosts = merge_hosts(parse_host_entries(list));
  if (hosts.empty()) reject(in_quotes(list), " names no host with a slot");
  return hosts;
}

std::vector<Host> parse_host_file(std::string_view text, const std::string& source) {
  std::vector<Host> hosts = parse_lines(text, source, false);
  if (hosts.empty()) reject(source, " names no host with a slot; ", kLineForms);
  return hosts;
}

std::vector<Host> read_host_file(const std::string& path) {
  return parse_host_file(read_text_file(path), path);
}

std::vector<Host> parse_discovery_output(std::string_view text) {
  return parse_lines(text, "the discovery script's output", true);
}

void check_user_name(const std::string& user) {
  if (!is_plain_name(user, "@")) reject(in_quotes(user), " is not a user name");
}

}  // namespace hvd
