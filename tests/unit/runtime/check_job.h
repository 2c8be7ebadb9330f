#pragma once

#include "tests/unit/catch.h"
#include "tests/unit/runtime/job.h"

namespace hvd::testing {

inline void check_job(const std::vector<int>& host_of_rank, const Settings& settings,
                      const std::function<void(const Rank&)>& body, const Quirk& quirk = nullptr) {
  const std::string thrown = run_job(host_of_rank, settings, body, quirk);
  INFO(thrown);
  CHECK(thrown.empty());
}

}  // namespace hvd::testing
