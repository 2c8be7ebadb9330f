// A job's hosts, as -H, a host file and the key `hosts` give them.
#pragma once

#include "config/options/option.h"

namespace hvd {

// The keys of a host that is written as a mapping.
Options host_options(Host& host);

OptionValue host_list_value(std::vector<Host>& hosts);
OptionValue host_file_value(std::vector<Host>& hosts);

}  // namespace hvd
