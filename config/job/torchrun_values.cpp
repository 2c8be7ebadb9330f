#include "config/job/torchrun_values.h"

#include <algorithm>
#include <cctype>

#include "common/address.h"
#include "common/strings.h"
#include "config/text/values.h"
#include "config/text/yaml.h"

namespace hvd {

NodeRange parse_node_range(const std::string& text) {
  const std::vector<std::string> ends = split(text, ':');
  const int64_t min = parse_integer(trim(ends.front())).value_or(0);
  const int64_t max = parse_integer(trim(ends.back())).value_or(0);
  if (ends.size() > 2 || min < 1 || max < min || max > kMaxHosts) {
    reject("expected N or MIN:MAX, from 1 to ", kMaxHosts, ", not ", in_quotes(text));
  }
  return {static_cast<int>(min), static_cast<int>(max)};
}

std::string parse_ranks_per_node(const std::string& text) {
  if (text == "gpu" || text == "cpu" || text == "auto") return text;
  const int64_t count = parse_integer(trim(text)).value_or(0);
  if (count < 1 || count > kMaxRanksPerHost) {
    reject("expected gpu, cpu, auto or a number from 1 to ", kMaxRanksPerHost, ", not ",
           in_quotes(text));
  }
  return cat(count);
}

bool is_plain_name(std::string_view text) {
  return text.size() <= 255 && std::ranges::all_of(text, [](unsigned char c) {
           return std::isalnum(c) != 0 || contains("-._:", std::string(1, static_cast<char>(c)));
         });
}

std::string parse_address(const std::string& text) {
  std::string host(trim(text));
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (!is_plain_name(host) || (contains(host, ":") && !IpAddress::parse(host))) {
    reject("expected a host's name or address, not ", in_quotes(text));
  }
  return host;
}

Endpoint parse_endpoint(const std::string& text) {
  const std::string whole(trim(text));
  const size_t colon = whole.rfind(':');
  if (colon == std::string::npos || whole.ends_with(']') || IpAddress::parse(whole)) {
    return {parse_address(whole)};
  }
  Endpoint endpoint{parse_address(whole.substr(0, colon)),
                    parse_count(whole.substr(colon + 1), 0, 65535)};
  if (endpoint.host.empty()) reject("expected HOST or HOST:PORT, not ", in_quotes(text));
  return endpoint;
}

StreamSet parse_stream_set(const std::string& text) {
  if (!contains(text, ":")) return {.mask = parse_count(text, 0, 3)};
  StreamSet streams;
  for (const std::string& item : split_list(text)) {
    const std::vector<std::string> parts = split(item, ':');
    if (parts.size() != 2) reject("expected LOCAL_RANK:STREAMS, as in 0:1, not ", in_quotes(item));
    streams.mask_by_local_rank[parse_count(parts[0], 0, kMaxRanksPerHost - 1)] =
        parse_count(parts[1], 0, 3);
  }
  return streams;
}

std::string to_text(const Endpoint& endpoint) {
  const std::string host =
      contains(endpoint.host, ":") ? cat('[', endpoint.host, ']') : endpoint.host;
  return endpoint.port == 0 ? host : cat(host, ':', endpoint.port);
}

std::string to_text(NodeRange range) {
  return range.min == range.max ? cat(range.min) : cat(range.min, ':', range.max);
}

std::string format_value(NodeRange range) {
  return yaml_quote(to_text(range));
}

std::string format_value(const Endpoint& endpoint) {
  return yaml_quote(to_text(endpoint));
}

std::string format_value(const StreamSet& streams) {
  std::vector<std::string> items;
  items.reserve(streams.mask_by_local_rank.size());
  for (const auto& [local_rank, mask] : streams.mask_by_local_rank)
    items.push_back(cat(local_rank, ':', mask));
  return items.empty() ? cat(streams.mask) : yaml_quote(join(items, ","));
}

}  // namespace hvd
