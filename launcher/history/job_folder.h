// The files in one job's folder.
//
// A job's launchers are numbered from 1, and launcher.N has what the Nth leaves for the next one.
// Making launcher.N+1 is what takes the job over, so that file also tells the Nth to write no more.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace hvd {

std::string record_path(const std::string& folder);
std::string series_path(const std::string& folder);
// The output is in numbered segments, of which the first and the last two are kept.
std::string output_path(const std::string& folder, int segment);
// A segment's index has a line "TIME OFFSET" for its first write, and for each later one that is
// kIndexSeconds after the last line's. TIME is in milliseconds since 1970.
std::string index_path(const std::string& folder, int segment);
inline constexpr double kIndexSeconds = 1;
// Returns the segments' numbers in order.
std::vector<int> output_segments(const std::string& folder);

std::string launcher_path(const std::string& folder, int epoch);
// Returns the path of the latest state that a launcher has left.
std::optional<std::string> latest_launcher_state(const std::string& folder);
// Makes the file of the next launcher, and returns its epoch. Returns nothing if another process is
// doing so too. `recorded_epoch` is that of the job's record.
std::optional<int> claim_job(const std::string& folder, int recorded_epoch);
bool is_superseded(const std::string& folder, int epoch);
// Erases the launchers' secrets, and leaves only what a former launcher looks for.
void clear_launcher_states(const std::string& folder);

// Removes only the files that a launcher writes, because a user may have put others beside them.
void remove_job_folder(const std::string& folder);

}  // namespace hvd
