#include "launcher/job/run_function.h"

#include <fcntl.h>

#include <cstdio>

#include "common/error.h"
#include "common/io.h"
#include "common/resource_limits.h"

namespace hvd {
namespace {

void write_file(const std::string& path, int how, std::string_view bytes) {
  const Fd file = open_file(path, O_WRONLY | O_CREAT | how, 0600);
  if (write_all(file.get(), bytes)) return;
  fail(ErrorKind::system, "cannot write ", path, ": ", write_error_text(errno));
}

}  // namespace

RunFunction::RunFunction(std::string directory, bool elastic)
    : directory_(std::move(directory)),
      elastic_(elastic),
      request_(open_file(directory_ + "/request", O_RDONLY)) {}

std::string RunFunction::request_chunk(size_t offset) const {
  std::string chunk(size_t{256} << 10, '\0');
  const ssize_t size =
      ::pread(request_.get(), chunk.data(), chunk.size(), static_cast<off_t>(offset));
  if (size < 0) fail_errno("cannot read ", directory_, "/request");
  chunk.resize(size);
  return chunk;
}

std::function<void()> RunFunction::result_writer(int worker, std::string chunk) {
  const std::string partial = cat(directory_, "/partial.", worker);
  if (!chunk.empty()) {
    const int how = begun_.insert(worker).second ? O_TRUNC : O_APPEND;
    return [partial, how, chunk = std::move(chunk)] { write_file(partial, how, chunk); };
  }
  if (!begun_.contains(worker)) return [] {};
  return [partial, whole = cat(directory_, elastic_ ? "/worker." : "/result.", worker)] {
    if (std::rename(partial.c_str(), whole.c_str()) != 0) fail_errno("cannot write ", whole);
  };
}

void RunFunction::publish(const std::vector<int>& workers) const {
  for (size_t rank = 0; rank < workers.size(); ++rank) {
    const std::string from = cat(directory_, "/worker.", workers[rank]);
    const std::string to = cat(directory_, "/result.", rank);
    if (std::rename(from.c_str(), to.c_str()) != 0 && errno != ENOENT) {
      fail_errno("cannot write ", to);
    }
  }
  write_file(directory_ + "/size", O_TRUNC, cat(workers.size(), '\n'));
}

void RunFunction::record_failure(const std::string& directory, const Outcome& outcome) {
  write_file(directory + "/failure", O_TRUNC, outcome.report + '\n');
  if (outcome.rank) write_file(directory + "/failed_rank", O_TRUNC, cat(*outcome.rank, '\n'));
}

}  // namespace hvd
