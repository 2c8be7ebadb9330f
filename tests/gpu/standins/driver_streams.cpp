// Streams and events.
#include <chrono>
#include <map>
#include <utility>
#include <vector>

#include "tests/gpu/standins/driver.h"

namespace standin {
namespace {

// Long enough for the host to run ahead of a stream that was idle.
constexpr auto kLateness = std::chrono::microseconds(500);

// A position in a stream. Without a stream it is an event never recorded, which counts as reached.
struct Mark {
  std::shared_ptr<Stream> stream;
  uint64_t position = 0;

  static Mark end_of(const std::shared_ptr<Stream>& stream) {
    const std::lock_guard lock(stream->mutex);
    return {stream, stream->queued};
  }
  [[nodiscard]] bool reached() const {
    if (!stream) return true;
    const std::lock_guard lock(stream->mutex);
    return stream->finished >= position;
  }
  void wait() const {
    if (!stream) return;
    std::unique_lock lock(stream->mutex);
    stream->changed.wait(lock, [&] { return stream->finished >= position; });
  }
};

struct Event {
  Context* context = nullptr;
  Mark mark;
};

struct Handles {
  std::mutex mutex;
  std::map<void*, std::shared_ptr<Stream>> streams;
  std::map<void*, std::unique_ptr<Event>> events;

  Event& event(void* handle) {
    const auto found = events.find(handle);
    require(found != events.end(), kInvalidHandle);
    return *found->second;
  }
};

Event read_event(void* handle) {
  current_context();
  auto& handles = immortal<Handles>();
  const std::lock_guard lock(handles.mutex);
  return handles.event(handle);
}

void serve(Stream& stream) {
  std::unique_lock lock(stream.mutex);
  while (true) {
    stream.changed.wait(lock, [&] { return stream.destroyed || !stream.tasks.empty(); });
    if (stream.tasks.empty()) return;
    lock.unlock();
    std::this_thread::sleep_for(kLateness);
    lock.lock();
    while (!stream.tasks.empty()) {
      const std::function<void()>& task = stream.tasks.front();
      lock.unlock();
      try {
        if (stream.context->broken == kSuccess) task();
      } catch (const Failure& failure) {
        stream.context->broken = failure.code;
      }
      lock.lock();
      stream.tasks.pop_front();
      ++stream.finished;
      stream.changed.notify_all();
    }
  }
}

void require_healthy(const Context& context) {
  require(context.broken == kSuccess, context.broken);
}

}  // namespace

std::shared_ptr<Stream> make_stream(Context& context) {
  auto stream = std::make_shared<Stream>();
  stream->context = &context;
  std::thread([stream] { serve(*stream); }).detach();
  auto& handles = immortal<Handles>();
  const std::lock_guard lock(handles.mutex);
  return handles.streams[stream.get()] = stream;
}

std::shared_ptr<Stream> find_stream(void* handle) {
  // 1 is CU_STREAM_LEGACY.
  if (reinterpret_cast<uintptr_t>(handle) <= 1) return current_context().default_stream;
  // The documentation allows any call to fail without a current context, so here they all do.
  current_context();
  auto& handles = immortal<Handles>();
  const std::lock_guard lock(handles.mutex);
  const auto found = handles.streams.find(handle);
  require(found != handles.streams.end(), kInvalidHandle);
  require_healthy(*found->second->context);
  return found->second;
}

void enqueue(Stream& stream, std::function<void()> task) {
  const std::lock_guard lock(stream.mutex);
  stream.tasks.push_back(std::move(task));
  ++stream.queued;
  stream.changed.notify_all();
}

void synchronize(const Context& context) {
  std::vector<Mark> marks;
  {
    auto& handles = immortal<Handles>();
    const std::lock_guard lock(handles.mutex);
    for (const auto& [handle, stream] : handles.streams) {
      if (stream->context == &context) marks.push_back(Mark::end_of(stream));
    }
  }
  for (const Mark& mark : marks) mark.wait();
}

extern "C" {

// The number of streams and events that exist, for finding leaks.
STANDIN_EXPORT size_t standin_live_handles() {
  auto& handles = immortal<Handles>();
  const std::lock_guard lock(handles.mutex);
  return handles.streams.size() + handles.events.size();
}

STANDIN_EXPORT void standin_set_capturing(void* stream, int capturing) {
  find_stream(stream)->capturing = capturing != 0;
}

STANDIN_EXPORT int cuStreamIsCapturing(void* stream, int* status) {
  return entry([&] { *status = find_stream(stream)->capturing ? 1 : 0; });
}

STANDIN_EXPORT int cuThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int current = 0;
  return entry([&] {
    require(*mode >= 0 && *mode <= 2, kInvalidValue);
    std::swap(*mode, current);
  });
}

STANDIN_EXPORT int cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return entry([&] {
    current_context();
    *least = 0;
    *greatest = -5;
  });
}

STANDIN_EXPORT int cuStreamCreateWithPriority(void** stream, unsigned flags, int /*priority*/) {
  return entry([&] {
    // Streams that wait for the default stream by themselves are not modelled.
    require(flags == 1, kNotSupported);
    *stream = make_stream(current_context()).get();
  });
}

STANDIN_EXPORT int cuStreamDestroy_v2(void* handle) {
  return entry([&] {
    const auto stream = find_stream(handle);
    require(stream.get() == handle, kInvalidHandle);
    auto& handles = immortal<Handles>();
    const std::scoped_lock lock(handles.mutex, stream->mutex);
    handles.streams.erase(handle);
    stream->destroyed = true;
    stream->changed.notify_all();
  });
}

STANDIN_EXPORT int cuStreamQuery(void* stream) {
  return entry([&] { require(Mark::end_of(find_stream(stream)).reached(), kNotReady); });
}

STANDIN_EXPORT int cuStreamSynchronize(void* handle) {
  return entry([&] {
    const auto stream = find_stream(handle);
    Mark::end_of(stream).wait();
    require_healthy(*stream->context);
  });
}

STANDIN_EXPORT int cuLaunchHostFunc(void* stream, void (*function)(void*), void* argument) {
  return entry([&] { enqueue(*find_stream(stream), [=] { function(argument); }); });
}

// The wait is for what the event holds now, whatever is recorded in it later.
STANDIN_EXPORT int cuStreamWaitEvent(void* stream, void* event, unsigned flags) {
  return entry([&] {
    require(flags == 0, kInvalidValue);
    enqueue(*find_stream(stream), [mark = read_event(event).mark] { mark.wait(); });
  });
}

STANDIN_EXPORT int cuEventCreate(void** out, unsigned /*flags*/) {
  return entry([&] {
    auto event = std::make_unique<Event>();
    event->context = &current_context();
    *out = event.get();
    auto& handles = immortal<Handles>();
    const std::lock_guard lock(handles.mutex);
    handles.events[*out] = std::move(event);
  });
}

STANDIN_EXPORT int cuEventDestroy_v2(void* event) {
  return entry([&] {
    auto& handles = immortal<Handles>();
    const std::lock_guard lock(handles.mutex);
    require(handles.events.erase(event) == 1, kInvalidHandle);
  });
}

STANDIN_EXPORT int cuEventRecord(void* handle, void* stream) {
  return entry([&] {
    const Mark mark = Mark::end_of(find_stream(stream));
    auto& handles = immortal<Handles>();
    const std::lock_guard lock(handles.mutex);
    Event& event = handles.event(handle);
    require(event.context == mark.stream->context, kInvalidHandle);
    event.mark = mark;
  });
}

STANDIN_EXPORT int cuEventQuery(void* handle) {
  return entry([&] {
    const Event event = read_event(handle);
    const bool reached = event.mark.reached();
    require_healthy(*event.context);
    require(reached, kNotReady);
  });
}

}  // extern "C"
}  // namespace standin
