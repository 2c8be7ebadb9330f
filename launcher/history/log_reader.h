// Reads back the output that a job's launcher keeps in the store.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <string_view>

namespace hvd {

// Empty `ranks` select every line, the launcher's own too. `follow` goes on until the job ends.
void read_logs(const std::string& folder, const std::set<int>& ranks, bool follow,
               const std::function<void(std::string_view)>& print);

}  // namespace hvd
