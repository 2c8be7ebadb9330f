// Host lists, in the forms that Horovod, the MPIs and the schedulers write them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "config/job_spec.h"

namespace hvd {

// Expands "n[1-2],o[08-10]" to n1, n2, o08, o09, o10.
std::vector<std::string> expand_names(std::string_view list);

// Takes "[user@]name[:slots]" with commas between. A name may hold ranges, or be an IPv6 address.
// Repeats are kept, for merge_hosts.
std::vector<Host> parse_host_entries(std::string_view list);

// Adds up the slots of a host that is listed again, and drops hosts with none. Once any host
// repeats, an entry without a count is one slot.
std::vector<Host> merge_hosts(const std::vector<Host>& entries);

// Takes the value of -H.
std::vector<Host> parse_host_list(std::string_view list);
// `source` names the text in messages.
std::vector<Host> parse_host_file(std::string_view text, const std::string& source);
std::vector<Host> read_host_file(const std::string& path);
// The output is like a host file, except that it may be empty and that repeated lines are ignored.
std::vector<Host> parse_discovery_output(std::string_view text);

// Names and users reach ssh as arguments, so they must not pass for options or shell syntax.
void check_user_name(const std::string& user);

}  // namespace hvd
