// The files through which horovod.run talks to its launcher, in the directory of --call-dir:
// `request` goes to every worker, and `result.<rank>`, `failure` and `failed_rank` come back. An
// elastic job also leaves `size`, which counts the ranks of its last generation.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "common/fd.h"
#include "launcher/policy/outcome.h"

namespace hvd {

class RunFunction {
 public:
  RunFunction(std::string directory, bool elastic);

  // The chunk of the request that starts at `offset`. It is empty at the end.
  [[nodiscard]] std::string request_chunk(size_t offset) const;
  // Returns a function that writes the chunk, on any thread. An empty chunk ends the result. Only
  // then does its file appear, so none is ever cut short.
  std::function<void()> result_writer(int worker, std::string chunk);
  // Names an elastic job's results by rank, which is known only in the end. `workers` is by rank.
  void publish(const std::vector<int>& workers) const;

  static void record_failure(const std::string& directory, const Outcome& outcome);

 private:
  std::string directory_;
  bool elastic_;
  Fd request_;
  std::set<int> begun_;
};

}  // namespace hvd
