#include "launcher/output/console.h"

#include <cerrno>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "common/io.h"
#include "common/resource_limits.h"

namespace hvd::console {
namespace {

struct Write {
  int fd;
  std::string bytes;
  std::function<void(int)> done;
};

struct Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Write> writes;  // The first stays while it is being written.
  bool has_thread = false;
  int prompt_fd = -1;  // Where a prompt is unfinished.
};

// The queue is never destroyed, because its thread may be stuck in a write at exit.
Queue& queue = *new Queue;

void perform(const Write& write) {
  const int error = write_all(write.fd, write.bytes) ? 0 : errno;
  if (write.done) write.done(error);
}

[[noreturn]] void drain() {
  std::unique_lock lock(queue.mutex);
  for (;;) {
    queue.changed.wait(lock, [] { return !queue.writes.empty(); });
    const Write& next = queue.writes.front();
    lock.unlock();
    perform(next);
    lock.lock();
    queue.writes.pop_front();
    queue.changed.notify_all();
  }
}

// The callers of these two hold the mutex.
void enqueue(Write next) {
  if (!queue.has_thread) return perform(next);
  queue.writes.push_back(std::move(next));
  queue.changed.notify_all();
}

void end_prompt_line() {
  if (queue.prompt_fd >= 0) enqueue({std::exchange(queue.prompt_fd, -1), "\n", {}});
}

}  // namespace

void start() {
  const std::lock_guard lock(queue.mutex);
  if (!queue.has_thread) make_thread(drain).detach();
  queue.has_thread = true;
}

void write(int fd, std::string bytes, std::function<void(int)> done) {
  const std::lock_guard lock(queue.mutex);
  if (!bytes.empty()) end_prompt_line();
  enqueue({fd, std::move(bytes), std::move(done)});
}

void write_prompt(int fd, std::string bytes) {
  const std::lock_guard lock(queue.mutex);
  queue.prompt_fd = bytes.ends_with('\n') ? -1 : fd;
  enqueue({fd, std::move(bytes), {}});
}

bool is_prompt_open() {
  const std::lock_guard lock(queue.mutex);
  return queue.prompt_fd >= 0;
}

void note_echo() {
  const std::lock_guard lock(queue.mutex);
  queue.prompt_fd = -1;
}

void close_prompt() {
  const std::lock_guard lock(queue.mutex);
  end_prompt_line();
}

void flush(std::optional<std::chrono::seconds> timeout) {
  std::unique_lock lock(queue.mutex);
  const auto empty = [] { return queue.writes.empty(); };
  if (timeout) {
    queue.changed.wait_for(lock, *timeout, empty);
  } else {
    queue.changed.wait(lock, empty);
  }
}

}  // namespace hvd::console
