// The files through which horovod.run talks to its launcher, in the directory of --call-dir:
// `request` goes to every worker, and `result.<rank>`, `failure` and `failed_rank` come back.
#pragma once

#include <set>
#include <string>
#include <string_view>

#include "common/fd.h"
#include "launcher/outcome.h"

namespace hvd {

class Call {
 public:
  explicit Call(std::string directory);

  // The piece of the request that starts at `offset`. It is empty at the end.
  [[nodiscard]] std::string request_piece(size_t offset) const;
  // An empty piece ends the result. Only then does its file appear, so none is ever cut short.
  void add_to_result(int rank, std::string_view piece);

  static void record_failure(const std::string& directory, const Outcome& outcome);

 private:
  std::string directory_;
  Fd request_;
  std::set<int> begun_;
};

}  // namespace hvd
