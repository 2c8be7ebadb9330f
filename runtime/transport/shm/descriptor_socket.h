#pragma once

#include "runtime/base/descriptor.h"

namespace hvd {

// How any member of a node gives a descriptor to all the others without a connection to each: a
// socket pair of which they all hold both ends. One shows a descriptor, the others copy it without
// taking it out, and the first clears it. The callers keep those steps apart. Nothing blocks.
struct DescriptorSocket {
  static DescriptorSocket create();

  [[nodiscard]] bool post(int descriptor) const;
  // None if nothing is posted, or if this process has too many.
  [[nodiscard]] Descriptor peek() const;
  void clear() const;

  Descriptor write_end, read_end;
};

}  // namespace hvd
