// Waits for collectives on a thread of its own. Were TensorFlow's threads to wait, two ranks could
// each fill theirs with collectives that the other has no thread left to start.
#pragma once

#include <chrono>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>

#include "python/tensorflow_bridge/collective.h"

namespace hvd::tf {

class Waiter {
 public:
  static Waiter& instance();

  // Runs a collective that has not been submitted, and calls `done` after its end. Throws only if
  // nothing was submitted; `done` is then untouched. The calling thread helps for up to
  // `inline_wait` seconds, which spares a quick operation the changes of thread.
  void run(std::unique_ptr<Collective> collective, Done& done, double inline_wait);

 private:
  using Clock = std::chrono::steady_clock;
  struct Entry {
    std::unique_ptr<Collective> collective;
    Done done;
    Clock::time_point since;
  };

  Waiter();
  [[noreturn]] void serve();
  bool finish_if_ended(Entry& entry, double seconds);

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::list<Entry> arrivals_;
  size_t unfinished_ = 0;  // Arrivals, and those that the thread has taken.
};

}  // namespace hvd::tf
