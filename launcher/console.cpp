#include "launcher/console.h"

#include <fcntl.h>

#include <cerrno>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "common/io.h"

namespace hvd::console {
namespace {

struct Write {
  int fd;
  std::string bytes;
  std::function<void(int)> done;
  std::string path;  // Instead of `fd`, unless empty.
};

struct Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Write> writes;  // The first stays while it is being written.
  bool has_thread = false;
};

// Never destroyed: its thread may be stuck in a write when the process exits.
Queue& queue = *new Queue;

int perform(const Write& write) {
  if (write.path.empty()) return write_all(write.fd, write.bytes) ? 0 : errno;
  const Fd file(::open(write.path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  return file && write_all(file.get(), write.bytes) ? 0 : errno;
}

[[noreturn]] void drain() {
  std::unique_lock lock(queue.mutex);
  for (;;) {
    queue.changed.wait(lock, [] { return !queue.writes.empty(); });
    const Write& next = queue.writes.front();
    lock.unlock();
    const int error = perform(next);
    if (next.done) next.done(error);
    lock.lock();
    queue.writes.pop_front();
    queue.changed.notify_all();
  }
}

void enqueue(Write write) {
  const std::lock_guard lock(queue.mutex);
  if (!queue.has_thread) std::thread(drain).detach();
  queue.has_thread = true;
  queue.writes.push_back(std::move(write));
  queue.changed.notify_all();
}

}  // namespace

void write(int fd, std::string bytes, std::function<void(int)> done) {
  enqueue({fd, std::move(bytes), std::move(done)});
}

void append(std::string path, std::string bytes, std::function<void(int)> done) {
  enqueue({-1, std::move(bytes), std::move(done), std::move(path)});
}

void flush(std::optional<std::chrono::seconds> limit) {
  std::unique_lock lock(queue.mutex);
  const auto empty = [] { return queue.writes.empty(); };
  if (limit) {
    queue.changed.wait_for(lock, *limit, empty);
  } else {
    queue.changed.wait(lock, empty);
  }
}

void restart_after_fork() {
  std::construct_at(&queue);
}

}  // namespace hvd::console
