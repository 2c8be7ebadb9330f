#include "launcher/history/job_folder.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <tuple>

#include "common/error.h"
#include "common/fd.h"
#include "common/strings.h"

namespace hvd {
namespace {

// A launcher that has claimed a job names itself in the record within this time.
constexpr time_t kClaimSeconds = 10;

// Returns the N of each STEM.N, in order.
std::vector<int> numbered_files(const std::string& folder, const char* stem) {
  std::vector<int> numbers;
  std::error_code error;
  for (std::filesystem::directory_iterator next(folder, error), end; next != end;
       next.increment(error)) {
    const std::filesystem::path& path = next->path();
    if (path.stem() != stem || !path.has_extension()) continue;
    if (const auto number = parse_integer(path.extension().native().substr(1))) {
      numbers.push_back(static_cast<int>(*number));
    }
  }
  std::ranges::sort(numbers);
  return numbers;
}

std::vector<int> epochs_in(const std::string& folder) {
  return numbered_files(folder, "launcher");
}

}  // namespace

std::string record_path(const std::string& folder) {
  return folder + "/record.json";
}

std::string series_path(const std::string& folder) {
  return folder + "/series.jsonl";
}

std::string output_path(const std::string& folder, int segment) {
  return cat(folder, "/output.", segment);
}

std::string index_path(const std::string& folder, int segment) {
  return cat(folder, "/times.", segment);
}

std::vector<int> output_segments(const std::string& folder) {
  return numbered_files(folder, "output");
}

std::string launcher_path(const std::string& folder, int epoch) {
  return cat(folder, "/launcher.", epoch);
}

std::optional<std::string> latest_launcher_state(const std::string& folder) {
  std::optional<std::string> latest;
  for (const int epoch : epochs_in(folder)) {
    const std::string path = launcher_path(folder, epoch);
    struct stat info{};
    if (::stat(path.c_str(), &info) == 0 && info.st_size > 0) latest = path;
  }
  return latest;
}

std::optional<int> claim_job(const std::string& folder, int recorded_epoch) {
  const std::vector<int> epochs = epochs_in(folder);
  const int last = std::max(recorded_epoch, epochs.empty() ? 0 : epochs.back());
  struct stat info{};
  if (last > recorded_epoch && ::stat(launcher_path(folder, last).c_str(), &info) == 0 &&
      std::abs(std::time(nullptr) - info.st_mtime) < kClaimSeconds) {
    return std::nullopt;
  }
  const std::string path = launcher_path(folder, last + 1);
  if (Fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600))) return last + 1;
  if (errno != EEXIST) fail_errno("cannot create ", path);
  return std::nullopt;
}

bool is_superseded(const std::string& folder, int epoch) {
  return ::access(launcher_path(folder, epoch + 1).c_str(), F_OK) == 0;
}

void clear_launcher_states(const std::string& folder) {
  for (const int epoch : epochs_in(folder)) {
    const std::string path = launcher_path(folder, epoch);
    ::unlink((path + ".new").c_str());
    std::ignore = epoch == 1 ? ::unlink(path.c_str()) : ::truncate(path.c_str(), 0);
  }
}

void remove_job_folder(const std::string& folder) {
  clear_launcher_states(folder);
  for (const int epoch : epochs_in(folder)) ::unlink(launcher_path(folder, epoch).c_str());
  for (const int segment : output_segments(folder)) ::unlink(output_path(folder, segment).c_str());
  for (const int segment : numbered_files(folder, "times"))
    ::unlink(index_path(folder, segment).c_str());
  for (const char* suffix : {".new", ""}) ::unlink((series_path(folder) + suffix).c_str());
  for (const char* suffix : {".new", ".reserve", ""})
    ::unlink((record_path(folder) + suffix).c_str());
  ::rmdir(folder.c_str());
}

}  // namespace hvd
