#include "python/tensorflow_bridge/api.h"

#include <dlfcn.h>

#include <cstdlib>

namespace hvd::tf {
namespace {

// The C API hands an asynchronous kernel a pointer to its caller's local C++ callback, and has no
// way to keep that beyond the call. We must move it out, and so must know its type. A mangled name
// proves the type: this is ThreadPoolDevice::ComputeAsync(..., std::function<void()>) as libstdc++
// spells it, whose layout that library's ABI has frozen.
constexpr const char* kTakesOurCallback =
    "_ZN10tensorflow16ThreadPoolDevice12ComputeAsyncEPNS_13AsyncOpKernelEPNS_15OpKernelContextE"
    "St8functionIFvvEE";

bool can_keep_callbacks([[maybe_unused]] void* library) {
#ifdef __GLIBCXX__
  return dlsym(library, kTakesOurCallback) != nullptr;
#else
  return false;
#endif
}

bool blocking_is_requested() {
  const char* const value = std::getenv("HVDRUN_TENSORFLOW_BLOCKING");
  return value != nullptr && std::string_view(value) == "1";
}

template <typename Function>
bool find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

Api load() {
  // Python loads it privately, so a search of the global scope would not find it.
  void* const library = dlopen("libtensorflow_framework.so.2", RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) {
    throw Failure(Code::internal, "this process has not loaded libtensorflow_framework.so.2");
  }
  Api found;
  const auto require = [&](const char* name, auto& function) {
    if (!find(library, name, function)) throw Failure(Code::internal, "its C API lacks ", name);
  };
#define HVD_REQUIRE(name, ...) require("TF_" #name, found.name);
  HVD_TF_FUNCTIONS(HVD_REQUIRE)
#undef HVD_REQUIRE
  find(library, "TF_KernelBuilder_Label", found.KernelBuilder_Label);
  found.asynchronous = find(library, "TF_NewAsyncKernelBuilder", found.NewAsyncKernelBuilder) &&
                       can_keep_callbacks(library) && !blocking_is_requested();
  return found;
}

}  // namespace

const Api& api() {
  static const Api loaded = load();
  return loaded;
}

void check(hvd_status status) {
  switch (status) {
    case HVD_OK:
      return;
    case HVD_INVALID_ARGUMENT:
      throw Failure(Code::invalid_argument, hvd_last_error());
    case HVD_MISMATCH:
    case HVD_NOT_INITIALIZED:
      throw Failure(Code::failed_precondition, hvd_last_error());
    default:
      throw Failure(Code::unknown, hvd_last_error());
  }
}

// horovod/tensorflow/elastic.py recognises our errors by this text.
Status::Status(const char* op_type, const std::exception& error) : Status() {
  const auto* const failure = dynamic_cast<const Failure*>(&error);
  api().SetStatus(get(), failure != nullptr ? failure->code() : Code::internal,
                  cat(op_type, " failed: ", error.what()).c_str());
}

void Status::check() const {
  const Code code = api().GetCode(get());
  if (code != Code::ok) throw Failure(code, api().Message(get()));
}

}  // namespace hvd::tf
