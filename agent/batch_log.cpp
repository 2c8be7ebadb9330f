#include "agent/batch_log.h"

#include <fcntl.h>

#include <algorithm>

#include "common/fd.h"
#include "common/io.h"
#include "common/text.h"

namespace hvd {

void BatchLog::write(int rank, const pb::Output& output) {
  const bool is_stderr = output.kind() == pb::Output::STDERR;
  if (!is_stderr && output.kind() != pb::Output::STDOUT) return;
  if (!files_.ranks().empty() && !std::ranges::binary_search(files_.ranks(), rank)) return;
  const std::string prefix =
      files_.prefix() ? cat('[', rank, is_stderr ? "]<stderr>:" : "]<stdout>:") : "";
  LineSplitter& stream = streams_[{output.worker(), output.kind()}];
  const std::string lines =
      output.data().empty() ? stream.finish(prefix) : stream.feed(output.data(), prefix);
  if (lines.empty()) return;
  // NFS learns where the file ends, which other nodes change, only when it is opened.
  const std::string& path = is_stderr ? files_.errors() : files_.output();
  const Fd file(::open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  if (file) write_all(file.get(), lines);
}

}  // namespace hvd
