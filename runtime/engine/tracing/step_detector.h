// Finds a training's steps in its reductions: a name that comes again marks the next step.
//
// This is Brent's cycle detection. It remembers one name, and takes another whenever that has not
// come for twice as many reductions as the last time. So it follows a program through its phases,
// whatever the number of reductions in a step, for one comparison each.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

namespace hvd {

class StepDetector {
 public:
  // Returns whether this reduction begins a step.
  bool begins_step(std::string_view name, int64_t now) {
    ++distance_;
    if (name == marker_) {
      limit_ = std::max(kMinLimit, 2 * distance_);
      distance_ = 0;
      return true;
    }
    if (distance_ < limit_ || is_numbered(name)) return false;
    marker_ = name;
    marked_at_ = now;
    limit_ *= 2;
    distance_ = 0;
    return false;
  }
  // When the name that marks steps was chosen, which is in the step before the first that counts.
  [[nodiscard]] int64_t marked_at() const { return marked_at_; }

 private:
  static constexpr uint64_t kMinLimit = 16;

  // An unnamed operation has one number, which never comes again. An unnamed parameter has two.
  static bool is_numbered(std::string_view name) {
    return name.substr(0, name.rfind('.')).ends_with(".noname");
  }

  std::string marker_;
  int64_t marked_at_ = 0;
  uint64_t distance_ = 0;
  uint64_t limit_ = 1;
};

}  // namespace hvd
