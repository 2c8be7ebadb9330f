// The values of torchrun's options. They follow config/text/values.h.
#pragma once

#include <string>

#include "config/job_spec.h"

namespace hvd {

// Takes "2" or "1:4".
NodeRange parse_node_range(const std::string& text);
// Takes a number, "gpu", "cpu" or "auto".
std::string parse_ranks_per_node(const std::string& text);
// Takes a name or an address, which for IPv6 may be in brackets.
std::string parse_address(const std::string& text);
// Takes "HOST" or "HOST:PORT".
Endpoint parse_endpoint(const std::string& text);
// Takes a mask from 0 to 3, or masks by local rank, as in "0:1,1:2".
StreamSet parse_stream_set(const std::string& text);

// Whether the text has only the characters of host names, addresses and interfaces.
bool is_plain_name(std::string_view text);

std::string to_text(const Endpoint& endpoint);
std::string to_text(NodeRange range);
std::string format_value(NodeRange range);
std::string format_value(const Endpoint& endpoint);
std::string format_value(const StreamSet& streams);

}  // namespace hvd
