#include "python/tensorflow_bridge/waiter.h"

#include <algorithm>
#include <utility>

#include "runtime/base/thread.h"

namespace hvd::tf {
namespace {

// The thread sleeps in the oldest operation, which is nearly always the next to end, and looks at
// the others between sleeps. Those grow with its age, so that a long wait costs no CPU.
constexpr double kMinSleep = 0.001;
constexpr double kMaxSleep = 0.02;
constexpr double kSleepPerAge = 0.125;

}  // namespace

// The instance is never destroyed: its thread may be running while the process exits.
Waiter& Waiter::instance() {
  static auto* const waiter = new Waiter;
  return *waiter;
}

Waiter::Waiter() {
  start_thread("hvd-tensorflow", [this] { serve(); }).detach();
}

void Waiter::run(std::unique_ptr<Collective> collective, Done& done, double inline_wait) {
  // The entry is made first, since nothing may throw once the runtime has the tensors.
  std::list<Entry> own;
  Entry& entry = own.emplace_back(std::move(collective), nullptr, Clock::now());
  std::unique_lock lock(mutex_);
  const bool idle = unfinished_ == 0;
  lock.unlock();

  entry.collective->submit(idle);
  // An operation behind unfinished ones is seldom quick, and is better fused with the next ones.
  if (idle && inline_wait > 0 && entry.collective->wait(inline_wait)) {
    own.clear();
    return done();
  }
  entry.done = std::move(done);
  lock.lock();
  arrivals_.splice(arrivals_.end(), own);
  ++unfinished_;
  lock.unlock();
  arrived_.notify_one();
}

void Waiter::serve() {
  std::list<Entry> entries;
  for (;;) {
    {
      std::unique_lock lock(mutex_);
      arrived_.wait(lock, [&] { return unfinished_ > 0; });
      entries.splice(entries.end(), arrivals_);
    }
    const std::chrono::duration<double> age = Clock::now() - entries.front().since;
    double sleep = std::clamp(age.count() * kSleepPerAge, kMinSleep, kMaxSleep);
    entries.remove_if(
        [&](Entry& entry) { return finish_if_ended(entry, std::exchange(sleep, 0)); });
  }
}

bool Waiter::finish_if_ended(Entry& entry, double seconds) {
  if (!entry.collective->wait(seconds)) return false;
  // Our references would keep the next ops from reusing the outputs' memory.
  entry.collective.reset();
  {
    const std::lock_guard lock(mutex_);
    --unfinished_;
  }
  std::exchange(entry.done, nullptr)();
  return true;
}

}  // namespace hvd::tf
