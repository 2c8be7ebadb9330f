#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace hvd {

// Puts the calling thread in IEEE's default mode for a scope. Frameworks turn on flush-to-zero for
// single threads, and any thread may run a reduction that every rank must get the same bits from.
class DefaultFloatMode {
 public:
#if defined(__x86_64__)
  DefaultFloatMode() {
    if ((saved_ & kUnusual) != 0) _mm_setcsr(saved_ & ~kUnusual);
  }
  ~DefaultFloatMode() {
    if ((saved_ & kUnusual) != 0) _mm_setcsr(saved_);
  }
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }
#endif
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr unsigned kUnusual = 0xe040;  // Flush to zero, rounding, denormals are zero.
  unsigned saved_ = _mm_getcsr();
#else
  std::fenv_t saved_{};
#endif
};

}  // namespace hvd
