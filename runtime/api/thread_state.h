#pragma once

#include "runtime/api/runtime.h"

namespace hvd {

// What a thread keeps between its calls, so that a small operation on the global set takes no
// process-wide lock and allocates nothing.
class ThreadState {
 public:
  // The state lasts until the thread ends, and so through the process's exit handlers.
  static ThreadState& current();

  // Throws unless the runtime is initialised. The set stays valid until this is next called, though
  // its engine may close.
  const ProcessSet& global_set();

  OperationPtr new_operation() {
    return spare_ ? std::move(spare_) : std::make_shared<Operation>();
  }
  // Keeps the operation's memory for the next one, if nothing else uses it.
  void recycle(OperationPtr op);

  // The texts that the C API has pointed this thread to.
  std::string last_error;
  std::string last_library_text;

 private:
  uint64_t epoch_ = 0;
  std::shared_ptr<const ProcessSet> global_set_;
  OperationPtr spare_;
};

}  // namespace hvd
