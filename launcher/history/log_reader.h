// Reads back the output that a job's launcher keeps in the store.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>

namespace hvd {

struct JobRecord;

struct LogQuery {
  std::set<int> ranks;          // None select every line, the launcher's own too.
  std::optional<double> since;  // In seconds since 1970.
  bool follow = false;          // Goes on until the job ends.
  // This is called, if given, for as long as the job is lost and can be taken over.
  std::function<void()> take_over;
  // This is called, if given, whenever all that is there has been printed.
  std::function<void(const JobRecord&)> on_caught_up;
  // If it is given, this hears where output is missing, instead of the user.
  std::function<void(const std::string&)> notify;
  // Reading ends early once this, if given, returns true.
  std::function<bool()> has_enough;
};

void read_logs(const std::string& folder, const LogQuery& query,
               const std::function<void(std::string_view)>& print);

// Returns the R of "[R]<stdout>:", which only a timestamp may precede. Our own lines have none.
std::optional<int64_t> rank_of(std::string_view line);
// Whether a worker has written the kept line to its standard output.
bool is_standard_output(std::string_view line);

}  // namespace hvd
