// The stand-in for libnccl.so.2, built once for each STANDIN_NCCL_VERSION with that version's
// functions, types and habits. Where NCCL's guide says that a use is unsafe, this ends the process.
//
// Faults, which standin_set_faults can turn on at any time:
//   init_error, init_hang   making a communicator fails, or never ends
//   connect_hang            the first launch never gets its connections
//   call_error              a launch is refused
//   network_error           a kernel hangs and ncclCommGetAsyncError says why
//   hang                    a kernel hangs and nothing says why
//   abort_hangs             ncclCommAbort never returns and stops nothing
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <random>
#include <set>
#include <utility>

#include "tests/gpu/standins/nccl_kernel.h"

namespace standin {

// With external linkage, because the exported functions take them.
struct UniqueId {
  char path[128];
};

struct Config {
  size_t size;
  unsigned magic;
  unsigned version;
  int blocking;
};

struct Communicator : std::enable_shared_from_this<Communicator> {
  Context* context = nullptr;
  std::optional<SharedRegion> region;
  int rank = 0;
  int size = 0;
  bool blocking = true;
  bool connected = false;
  std::atomic<int> state{0};
  std::atomic<int> callers{0};
  std::atomic<bool> aborted{false};
  std::thread job;
  std::thread::id job_starter;
};

namespace {

constexpr int kVersion = STANDIN_NCCL_VERSION;

// ncclResult_t
enum Code : int {
  kOk,
  kCudaError,
  kSystemError,
  kInternalError,
  kBadArgument,
  kBadUsage,
  kRemoteError,
  kInProgress
};

struct Refusal : std::runtime_error {
  Refusal(Code result, const char* why) : runtime_error(why), code(result) {}
  Code code;
};

struct Library {
  std::mutex mutex;
  std::set<std::shared_ptr<Communicator>> live;
  std::deque<std::string> errors{""};
  std::atomic<size_t> calls{0};
  std::atomic<size_t> threads{0};
};

struct Group {
  int depth = 0;
  Communicator* communicator = nullptr;
  void* stream = nullptr;
  std::vector<Call> calls;
};

thread_local Group group;
// From 2.19 to 2.25 a deferred launch leaves the thread's group pointing at its communicator, until
// a call other than ncclCommGetAsyncError finds that communicator ready.
thread_local const Communicator* left_in_group = nullptr;
thread_local size_t calls_of_this_thread = 0;

[[noreturn]] void crash(const char* why) {
  std::fprintf(stderr, "stand-in NCCL: %s\n", why);
  std::abort();
}

void insist(bool condition, Code code, const char* why) {
  if (!condition) throw Refusal{code, why};
}

Code report(Code code, const std::string& why) {
  auto& library = immortal<Library>();
  const std::lock_guard lock(library.mutex);
  library.errors.push_back(why);
  if (kVersion < 21300) std::fprintf(stderr, "NCCL WARN %s\n", why.c_str());
  return code;
}

template <typename Body>
int guarded(Body&& body) try {
  return body();
} catch (const Refusal& refusal) {
  return report(refusal.code, refusal.what());
} catch (const Failure& failure) {
  return report(kCudaError, "Cuda failure " + std::to_string(failure.code));
}

// Marks a thread as being inside a call on the communicator.
class Inside {
 public:
  explicit Inside(Communicator* handle, bool may_share = false) {
    auto& library = immortal<Library>();
    const std::lock_guard lock(library.mutex);
    for (const auto& live : library.live) {
      if (live.get() == handle) held_ = live;
    }
    if (!held_) crash("a communicator was used after it had been freed");
    if (held_->callers++ > 0 && !may_share) crash("two threads used one communicator at once");
  }
  Inside(const Inside&) = delete;
  Inside& operator=(const Inside&) = delete;
  ~Inside() { --held_->callers; }

 private:
  std::shared_ptr<Communicator> held_;
};

void ensure_ready(const Communicator& comm) {
  insist(comm.state != kInProgress, kBadArgument,
         "Attempt to use communicator before the previous operation returned ncclSuccess");
  if (left_in_group == &comm) left_in_group = nullptr;
}

template <typename Condition>
void await(const Communicator& comm, Condition&& condition) {
  while (!condition()) {
    insist(!comm.aborted, kInternalError, "aborted");
    usleep(200);
  }
}

// Runs `work` now or, for a communicator that does not block, a little later on another thread.
template <typename Work>
int start(Communicator& comm, bool defer, const Work& work) {
  if (comm.job.joinable()) comm.job.join();
  if (comm.blocking || !defer) return guarded(work);
  comm.state = kInProgress;
  comm.job_starter = std::this_thread::get_id();
  ++immortal<Library>().threads;
  comm.job = std::thread([&comm, work] {
    usleep(1500);
    int expected = kInProgress;
    comm.state.compare_exchange_strong(expected, guarded(work));
  });
  return kInProgress;
}

Code connect(Communicator& comm, const std::string& path, size_t place) {
  insist(!has_fault("init_error"), kSystemError, "socketStartConnect: Connection refused");
  await(comm, [] { return !has_fault("init_hang"); });
  SharedRegion::Member& me = comm.region->member(comm.rank);
  me.version = kVersion;
  me.size = comm.size;
  me.place = place;
  insist(me.pid.exchange(getpid()) == 0, kBadUsage, "a rank or a unique id was used twice");
  std::set<size_t> places;
  for (int rank = 0; rank < comm.size; ++rank) {
    const SharedRegion::Member& other = comm.region->member(rank);
    await(comm, [&] { return other.pid != 0; });
    insist(other.size == comm.size, kBadUsage, "mismatch in rank count");
    insist(other.version == kVersion, kBadUsage, "Mismatched NCCL version detected");
    insist(places.insert(other.place).second, kBadUsage, "Duplicate GPU detected");
  }
  unlink(path.c_str());
  return kOk;
}

int create(Communicator** out, int size, const UniqueId& id, int rank, bool blocking) {
  insist(rank >= 0 && rank < size && size <= SharedRegion::kMaxRanks, kBadArgument, "Invalid rank");
  auto comm = std::make_shared<Communicator>();
  comm->context = &current_context();
  comm->region.emplace(id.path);
  comm->rank = rank;
  comm->size = size;
  const char* forced = std::getenv("NCCL_COMM_BLOCKING");
  comm->blocking = forced != nullptr && kVersion >= 21400 ? *forced == '1' : blocking;
  const char* host = std::getenv("NCCL_HOSTID");
  const size_t place = std::hash<std::string>()(host != nullptr ? host : "") + comm->context->gpu;
  const int result = start(*comm, true, [&made = *comm, path = std::string(id.path), place] {
    return connect(made, path, place);
  });
  *out = nullptr;
  if (result != kOk && result != kInProgress) return result;
  auto& library = immortal<Library>();
  const std::lock_guard lock(library.mutex);
  library.live.insert(comm);
  *out = comm.get();
  return result;
}

constexpr Code kNetworkError = kVersion < 21300 ? kSystemError : kRemoteError;

// An aborted kernel leaves garbage behind, and the stream goes on as if all were well.
void kernel(Communicator& comm, const std::vector<Call>& calls) {
  try {
    if (has_fault("network_error")) {
      comm.state = report(kNetworkError, "NET/IB: Got completion with error 12");
    } else if (!has_fault("hang") && !comm.aborted) {
      return run_group({*comm.context, *comm.region, comm.rank, comm.size, comm.aborted}, calls);
    }
  } catch (const Disagreement& disagreement) {
    comm.state = report(kBadUsage, disagreement.what());
  } catch (const PeerClosed&) {
    comm.state = report(kNetworkError, "socketProgress: Connection closed by remote peer");
  } catch (const Aborted&) {
    comm.state = kInternalError;
  }
  while (!comm.aborted) usleep(1000);
  // A kernel takes a while to notice.
  usleep(20000);
  for (const Call& call : calls) {
    if (call.output == nullptr || call.count == 0 || call.function == Function::reduce) continue;
    std::memset(resolve(*comm.context, call.output, call.bytes()), 0xee, call.bytes());
  }
}

int launch() {
  const Group ended = std::exchange(group, {});
  if (ended.calls.empty()) return kOk;
  Communicator& comm = *ended.communicator;
  const Inside inside(&comm);
  const auto stream = find_stream(ended.stream);
  insist(stream->context == comm.context, kCudaError, "the stream belongs to another device");
  immortal<Library>().calls += ended.calls.size();
  calls_of_this_thread += ended.calls.size();
  // Up to 2.22 only a launch that has to connect is deferred.
  const bool connects = !std::exchange(comm.connected, true);
  const bool defer = connects || kVersion >= 22300;
  if (defer && !comm.blocking && kVersion >= 21900 && kVersion < 22602) left_in_group = &comm;
  return start(comm, defer, [&comm, stream, connects, calls = ended.calls] {
    await(comm, [&] { return !connects || !has_fault("connect_hang"); });
    insist(!has_fault("call_error"), kSystemError, "Call to ibv_reg_mr failed");
    enqueue(*stream, [held = comm.shared_from_this(), calls] { kernel(*held, calls); });
    return kOk;
  });
}

void check_overlap(const Call& call, const Communicator& comm) {
  if (call.point_to_point() || call.input == nullptr || call.output == nullptr) return;
  const size_t all = call.bytes() * comm.size;
  const size_t mine = call.bytes() * comm.rank;
  const bool gather = call.function == Function::all_gather;
  const bool scatter = call.function == Function::reduce_scatter;
  const bool in_place = call.input + (scatter ? mine : 0) == call.output + (gather ? mine : 0);
  const bool apart = call.input + (scatter ? all : call.bytes()) <= call.output ||
                     call.output + (gather ? all : call.bytes()) <= call.input;
  if (!in_place && !apart) crash("the buffers overlap without being in place");
}

// A group is held to the strictest rules of any supported version.
void check_group(const Call& call, const Communicator* comm, const void* stream) {
  if (group.calls.empty()) return;
  insist(comm == group.communicator && stream == group.stream, kBadUsage,
         "mixing different streams within a group call is not supported");
  insist(group.calls.size() < 2048, kBadUsage, "Too many aggregated operations");
  for (const Call& other : group.calls) {
    insist(other.point_to_point() == call.point_to_point(), kBadUsage,
           "collectives and send or receive in one group");
    insist(!call.point_to_point() || other.function != call.function || other.peer != call.peer,
           kBadUsage, "two transfers with one peer in one group");
  }
}

int submit(const Call& call, Communicator* comm, void* stream) {
  return guarded([&] {
    {
      const Inside inside(comm);
      ensure_ready(*comm);
      if (left_in_group != nullptr) crash("the thread's group points at another communicator");
      if (comm->state != kOk) return comm->state.load();
      insist(call.type >= 0 && call.type < (kVersion < 21000 ? 9 : 10), kBadArgument,
             "invalid type");
      insist(call.reduction >= 0 && call.reduction < 4, kBadArgument,
             "invalid reduction operation");
      insist(call.peer >= 0 && call.peer < comm->size, kBadArgument, "invalid root");
      check_overlap(call, *comm);
      check_group(call, comm, stream);
    }
    group.communicator = comm;
    group.stream = stream;
    group.calls.push_back(call);
    return group.depth > 0 ? kOk : launch();
  });
}

// It frees device memory, and so waits for every kernel on the device, those of other
// communicators too. Since 2.14 it also waits until the other ranks have closed or died.
int release(Communicator* comm, bool abort) {
  // Since 2.14 a call that blocks watches the abort flag, which PyTorch's watchdog relies on.
  const Inside inside(comm, abort && comm->blocking && kVersion >= 21400);
  while (abort && has_fault("abort_hangs")) usleep(100000);
  if (kVersion < 21900 && comm->state == kInProgress &&
      comm->job_starter != std::this_thread::get_id()) {
    crash("freed under a job, which only the thread that started it can find");
  }
  if (!abort && comm->state == kInProgress) crash("destroyed while an operation was in progress");
  comm->aborted = abort;
  while (comm->callers > 1) usleep(200);
  if (left_in_group == comm) left_in_group = nullptr;
  if (comm->job.joinable()) comm->job.join();
  synchronize(*comm->context);
  comm->region->member(comm->rank).closed = true;
  for (int rank = 0; kVersion >= 21400 && !abort && rank < comm->size; ++rank) {
    const SharedRegion::Member& other = comm->region->member(rank);
    while (!other.closed && other.pid != 0 && kill(other.pid, 0) == 0) usleep(500);
  }
  auto& library = immortal<Library>();
  const std::lock_guard lock(library.mutex);
  library.live.erase(comm->shared_from_this());
  return kOk;
}

}  // namespace

extern "C" {

STANDIN_EXPORT size_t standin_nccl_calls() {
  return immortal<Library>().calls;
}

STANDIN_EXPORT size_t standin_nccl_calls_of_this_thread() {
  return calls_of_this_thread;
}

STANDIN_EXPORT size_t standin_nccl_threads() {
  return immortal<Library>().threads;
}

// A process that is killed loses NCCL's sockets before the runtime's. This widens that gap.
STANDIN_EXPORT size_t standin_close_sockets() {
  auto& library = immortal<Library>();
  const std::lock_guard lock(library.mutex);
  for (const auto& comm : library.live) comm->region->member(comm->rank).closed = true;
  return library.live.size();
}

STANDIN_EXPORT size_t standin_live_communicators() {
  auto& library = immortal<Library>();
  const std::lock_guard lock(library.mutex);
  return library.live.size();
}

STANDIN_EXPORT int ncclGetVersion(int* version) {
  *version = kVersion;
  return kOk;
}

STANDIN_EXPORT const char* ncclGetErrorString(int code) {
  static constexpr const char* kTexts[] = {"no error",
                                           "unhandled cuda error",
                                           "unhandled system error",
                                           "internal error",
                                           "invalid argument",
                                           "invalid usage",
                                           "remote process exited or there was a network error",
                                           "NCCL operation in progress"};
  return code >= 0 && code <= kInProgress ? kTexts[code] : "unknown result code";
}

// The id names a file in STANDIN_DIR, which lasts only until all ranks have mapped it.
STANDIN_EXPORT int ncclGetUniqueId(UniqueId* id) {
  const char* folder = std::getenv("STANDIN_DIR");
  *id = {};
  const size_t length =
      std::snprintf(id->path, sizeof id->path, "%s/nccl-%d-%x",
                    folder != nullptr ? folder : "/dev/shm", getpid(), std::random_device()());
  return length < sizeof id->path ? kOk : report(kSystemError, "STANDIN_DIR is too long");
}

STANDIN_EXPORT int ncclCommInitRank(Communicator** out, int size, UniqueId id, int rank) {
  return guarded([&] { return create(out, size, id, rank, true); });
}

STANDIN_EXPORT int ncclCommGetAsyncError(Communicator* comm, int* state) {
  const Inside inside(comm);
  *state = comm->state;
  return kOk;
}

STANDIN_EXPORT int ncclCommCount(Communicator* comm, int* count) {
  return guarded([&] {
    const Inside inside(comm);
    ensure_ready(*comm);
    *count = comm->size;
    return comm->state.load();
  });
}

STANDIN_EXPORT int ncclCommDestroy(Communicator* comm) {
  return release(comm, false);
}

STANDIN_EXPORT int ncclCommAbort(Communicator* comm) {
  return release(comm, true);
}

#if STANDIN_NCCL_VERSION >= 21400
STANDIN_EXPORT const char* ncclGetLastError(Communicator* /*comm*/) {
  auto& library = immortal<Library>();
  const std::lock_guard lock(library.mutex);
  return library.errors.back().c_str();
}

STANDIN_EXPORT int ncclCommInitRankConfig(Communicator** out, int size, UniqueId id, int rank,
                                          const Config* config) {
  return guarded([&] {
    insist(config->size >= sizeof(Config) && config->magic == 0xcafebeef, kBadArgument,
           "ncclConfig_t argument not initialized via NCCL_CONFIG_INITIALIZER");
    return create(out, size, id, rank, config->version < 21400 || config->blocking != 0);
  });
}

STANDIN_EXPORT int ncclCommFinalize(Communicator* comm) {
  const Inside inside(comm);
  if (comm->state != kOk) return report(kBadArgument, "the communicator is not ready");
  return start(*comm, true, [] { return kOk; });
}
#endif

STANDIN_EXPORT int ncclGroupStart() {
  ++group.depth;
  return kOk;
}

STANDIN_EXPORT int ncclGroupEnd() {
  if (group.depth == 0) return report(kBadUsage, "ncclGroupEnd: not in a group call");
  return --group.depth > 0 ? kOk : guarded(launch);
}

STANDIN_EXPORT int ncclAllReduce(const char* in, char* out, size_t count, int type, int reduction,
                                 Communicator* comm, void* stream) {
  return submit({Function::all_reduce, in, out, count, type, reduction}, comm, stream);
}

STANDIN_EXPORT int ncclReduce(const char* in, char* out, size_t count, int type, int reduction,
                              int root, Communicator* comm, void* stream) {
  return submit({Function::reduce, in, out, count, type, reduction, root}, comm, stream);
}

STANDIN_EXPORT int ncclReduceScatter(const char* in, char* out, size_t count, int type,
                                     int reduction, Communicator* comm, void* stream) {
  return submit({Function::reduce_scatter, in, out, count, type, reduction}, comm, stream);
}

STANDIN_EXPORT int ncclBroadcast(const char* in, char* out, size_t count, int type, int root,
                                 Communicator* comm, void* stream) {
  return submit({Function::broadcast, in, out, count, type, 0, root}, comm, stream);
}

STANDIN_EXPORT int ncclAllGather(const char* in, char* out, size_t count, int type,
                                 Communicator* comm, void* stream) {
  return submit({Function::all_gather, in, out, count, type}, comm, stream);
}

STANDIN_EXPORT int ncclSend(const char* in, size_t count, int type, int peer, Communicator* comm,
                            void* stream) {
  return submit({Function::send, in, nullptr, count, type, 0, peer}, comm, stream);
}

STANDIN_EXPORT int ncclRecv(char* out, size_t count, int type, int peer, Communicator* comm,
                            void* stream) {
  return submit({Function::recv, nullptr, out, count, type, 0, peer}, comm, stream);
}

}  // extern "C"
}  // namespace standin
