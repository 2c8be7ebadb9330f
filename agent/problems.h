#pragma once

#include <string>

#include "proto/control.pb.h"

namespace hvd {

// The values are what the launcher exits with.
enum class Severity { warning = 0, cannot_start = 125, cannot_run = 126, not_found = 127 };

inline void add_problem(pb::Prepared& report, Severity severity, const std::string& text,
                        const std::string& fix) {
  pb::Problem& problem = *report.add_problems();
  problem.set_status(static_cast<int>(severity));
  problem.set_text(text);
  problem.set_fix(fix);
}

}  // namespace hvd
