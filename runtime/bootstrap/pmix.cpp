// PMIx has no public wire protocol, so this opens the launcher's own client library.
#include <dlfcn.h>

#include <cstdlib>
#include <future>

#include "common/error.h"
#include "runtime/base/machine.h"
#include "runtime/bootstrap/bootstrap.h"

namespace hvd {
namespace {

// The part of pmix_common.h that we use. The standard fixes these layouts and numbers.
struct Process {
  char job[256];
  uint32_t rank;
};

struct Value {
  uint16_t type;
  union {
    bool flag;
    uint32_t number;
    struct {
      char* data;
      size_t size;
    } bytes;
    void* room[3];
  };
};

struct Info {
  char key[512];
  uint32_t flags;
  Value value;
};

constexpr uint16_t kBool = 1;
constexpr uint16_t kUint32 = 14;
constexpr uint16_t kByteObject = 27;
constexpr uint8_t kGlobalScope = 3;
constexpr uint32_t kWholeJob = UINT32_MAX - 1;
constexpr int kAlreadyDone = -157;

// A copy that MPI has loaded must be the only one. Otherwise the launcher's is sure to fit it.
void* open_library() {
  constexpr const char* kName = "libpmix.so.2";
  void* library = ::dlopen(kName, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
  if (library != nullptr) return library;
  const std::string launchers = library_of_an_ancestor(kName);
  // The library must be global, because its plug-ins expect to find its symbols.
  if (!launchers.empty()) library = ::dlopen(launchers.c_str(), RTLD_NOW | RTLD_GLOBAL);
  if (library == nullptr) library = ::dlopen(kName, RTLD_NOW | RTLD_GLOBAL);
  if (library == nullptr) {
    fail(ErrorKind::system, "this process was started through PMIx, but cannot load its library (",
         ::dlerror(),
         "). Put it on LD_LIBRARY_PATH, import mpi4py.MPI before init(), or launch with hvdrun");
  }
  return library;
}

// A process has one client for life. The library counts its users, so MPI can be one too.
class Pmix {
 public:
  static Pmix& instance() {
    static Pmix* const pmix = new Pmix;
    return *pmix;
  }

  [[nodiscard]] int rank() const { return static_cast<int>(me_.rank); }
  [[nodiscard]] int size() const { return size_; }

  std::vector<std::string> exchange(std::string mine, const CancelCheck& check_cancel) {
    const std::string key = cat("hvdrun.", rounds_++);
    Value value{kByteObject, {.bytes = {mine.data(), mine.size()}}};
    call("PMIx_Put", kGlobalScope, key.c_str(), &value);
    call("PMIx_Commit");
    fence(check_cancel);
    std::vector<std::string> all;
    all.reserve(size_);
    for (int owner = 0; owner < size_; ++owner) {
      const Value theirs = get(owner, key.c_str(), kByteObject);
      all.emplace_back(theirs.bytes.data, theirs.bytes.size);
      std::free(theirs.bytes.data);
    }
    return all;
  }

 private:
  Pmix() {
    call("PMIx_Init", &me_, kNoInfo, size_t{0});
    size_ = static_cast<int>(get(kWholeJob, "pmix.job.size", kUint32).number);
    // mpirun takes an exit without this for a crash.
    std::atexit([] {
      const Pmix& pmix = instance();
      if (::getpid() == pmix.pid_) pmix.finalize_(nullptr, 0);
    });
  }

  template <typename... Arguments>
  using Function = int (*)(Arguments...);

  template <typename... Arguments>
  Function<Arguments...> function(const char* name) const {
    void* address = ::dlsym(library_, name);
    if (address == nullptr) fail(ErrorKind::system, "the PMIx library lacks ", name);
    return reinterpret_cast<Function<Arguments...>>(address);
  }

  template <typename... Arguments>
  int call(const char* name, Arguments... arguments) const {
    const int status = function<Arguments...>(name)(arguments...);
    if (status != 0 && status != kAlreadyDone) refused(name, status);
    return status;
  }

  [[noreturn]] void refused(const char* name, int status) const {
    const auto describe =
        reinterpret_cast<const char* (*)(int)>(::dlsym(library_, "PMIx_Error_string"));
    fail(ErrorKind::aborted, "cannot reach the other ranks through the launcher: ", name, " gave ",
         describe != nullptr ? describe(status) : cat(status));
  }

  Value get(uint32_t owner, const char* key, uint16_t type) const {
    Process process = me_;
    process.rank = owner;
    Value* found = nullptr;
    call("PMIx_Get", &process, key, kNoInfo, size_t{0}, &found);
    const Value value = *found;
    std::free(found);
    if (value.type != type) fail(ErrorKind::system, "PMIx holds ", key, " in an unexpected type");
    return value;
  }

  void fence(const CancelCheck& check_cancel) const {
    // The library may use these after an abandoned wait has returned.
    static const Info collect{"pmix.collect", 0, {kBool, {.flag = true}}};
    auto* outcome = new std::promise<int>;
    std::future<int> status = outcome->get_future();
    void (*const done)(int, void*) = [](int result, void* context) {
      const std::unique_ptr<std::promise<int>> owned(static_cast<std::promise<int>*>(context));
      owned->set_value(result);
    };
    const Process* everyone = nullptr;
    if (call("PMIx_Fence_nb", everyone, size_t{0}, &collect, size_t{1}, done, outcome) != 0) {
      done(0, outcome);
    }
    while (status.wait_for(kCancelCheckInterval) != std::future_status::ready) check_cancel();
    if (const int result = status.get(); result != 0) refused("PMIx_Fence_nb", result);
  }

  static constexpr const Info* kNoInfo = nullptr;

  void* library_ = open_library();
  Function<const Info*, size_t> finalize_ = function<const Info*, size_t>("PMIx_Finalize");
  pid_t pid_ = ::getpid();
  Process me_{};
  int size_ = 0;
  uint64_t rounds_ = 0;
};

}  // namespace

BootstrapAllgather pmix_allgather() {
  Pmix& pmix = Pmix::instance();
  return {"PMIx", pmix.rank(), pmix.size(),
          [&pmix](const std::string& mine, const CancelCheck& check_cancel) {
            return pmix.exchange(mine, check_cancel);
          }};
}

}  // namespace hvd
