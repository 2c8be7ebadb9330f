#pragma once

#include <string>
#include <vector>

#include "proto/sample.pb.h"

namespace hvd {

struct TestFrame {
  std::string file;
  int line = 0;
  std::string function;
};

// The frames are innermost first.
inline void set_stack(pb::WorkerSample& sample, const std::vector<TestFrame>& frames) {
  sample.clear_stacks();
  pb::Stack& stack = *sample.add_stacks();
  stack.set_is_main(true);
  for (const auto& [file, line, function] : frames) {
    pb::Stack::Frame& frame = *stack.add_frames();
    frame.set_file(file);
    frame.set_line(line);
    frame.set_function(function);
  }
}

}  // namespace hvd
