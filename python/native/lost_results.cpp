#include "python/native/lost_results.h"

#include <atomic>
#include <memory>
#include <string>

#include "python/native/errors.h"

namespace hvd::python {
namespace {

struct Loss {
  unsigned generation = 0;
  hvd_status status = HVD_ABORTED;
  std::string reason;
};

std::atomic<unsigned> generation = 0;
// The GIL guards these two. An error other than an abort may be harmless, so only its like counts.
bool failure_is_known = false;
std::string known_error;

int raise_loss(void* argument) {
  const std::unique_ptr<const Loss> loss(static_cast<const Loss*>(argument));
  if (loss->generation != generation || failure_is_known || known_error.ends_with(loss->reason)) {
    return 0;
  }
  raise_error(loss->status, ("the results of GPU operations are lost: " + loss->reason).c_str());
  return -1;
}

}  // namespace

void raise_in_main_thread(void* /*context*/, hvd_status status, const char* reason) {
  auto* const loss = new Loss{generation, status, reason};
  if (Py_AddPendingCall(raise_loss, loss) != 0) delete loss;
}

void forget_failures() {
  ++generation;
  failure_is_known = false;
  known_error.clear();
}

void note_failure(hvd_status status, const char* message) {
  if (status == HVD_MISMATCH || status == HVD_SYSTEM_ERROR) known_error = message;
  if (status == HVD_ABORTED) failure_is_known = true;
}

PyObject* acknowledge_failure(PyObject* /*module*/, PyObject* /*unused*/) {
  failure_is_known = true;
  return Py_BuildValue("");
}

PyObject* check_results(PyObject* /*module*/, PyObject* /*unused*/) {
  return none_or_raise(wait_in_slices(hvd_check_results));
}

}  // namespace hvd::python
