// Slurm kills a batch script's launcher as soon as the job is cancelled, while the workers still
// save. What they write from then on goes straight to the files that the launcher was writing to.
#pragma once

#include <map>
#include <utility>

#include "common/lines.h"
#include "proto/control.pb.h"

namespace hvd {

class BatchLog {
 public:
  explicit BatchLog(pb::BatchLog files) : files_(std::move(files)) {}

  void write(int rank, const pb::Output& output);

 private:
  pb::BatchLog files_;
  std::map<std::pair<int, int>, LineSplitter> streams_;  // The key is the worker and the kind.
};

}  // namespace hvd
