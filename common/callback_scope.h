// Ties callbacks to the life of the object that they use. A callback that has passed through a
// scope does nothing once that scope is destroyed or cancelled.
#pragma once

#include <memory>
#include <tuple>
#include <utility>

#include "common/event_loop.h"

namespace hvd {

class CallbackScope {
 public:
  explicit CallbackScope(EventLoop& loop) : loop_(loop) {}
  CallbackScope(const CallbackScope&) = delete;

  // Cancels the callbacks so far, but not later ones.
  void cancel() { alive_ = std::make_shared<bool>(); }

  // The result must be called on the loop.
  template <typename Function>
  [[nodiscard]] auto guard(Function callback) const {
    return [alive = std::weak_ptr(alive_), callback = std::move(callback)](auto&&... arguments) {
      if (!alive.expired()) callback(std::forward<decltype(arguments)>(arguments)...);
    };
  }

  // The result may be called on any thread. It moves its arguments to `callback` on the loop.
  template <typename Function>
  [[nodiscard]] auto from_any_thread(Function callback) const {
    return [&loop = loop_, guarded = guard(std::move(callback))](auto... arguments) {
      auto held = std::make_shared<std::tuple<decltype(arguments)...>>(std::move(arguments)...);
      loop.post([guarded, held] { std::apply(guarded, std::move(*held)); });
    };
  }

  void post(Callback callback) const { loop_.post(guard(std::move(callback))); }

  // Runs blocking `work` on a thread, and passes its result to `on_result` on the loop. `work` may
  // outlive the scope, so it must own what it uses.
  template <typename Work, typename Function>
  void in_background(Work work, Function on_result) const {
    loop_.in_background([work = std::move(work), guarded = guard(std::move(on_result))] {
      return Callback([guarded, result = work()] { guarded(result); });
    });
  }

 private:
  EventLoop& loop_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();
};

}  // namespace hvd
