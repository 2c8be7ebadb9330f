// What `hvdrun jobs` and `hvdrun status` print.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/history/record.h"

namespace hvd {

// What only a running launcher knows.
struct LiveView {
  struct Rank {
    std::string activity;
    std::string operation;  // The oldest operation in flight, else the last to end.
    std::optional<int> pid;
    std::optional<uint64_t> operations;
    std::optional<double> rate;     // Operations per second.
    std::optional<double> waiting;  // The fraction of its time, from 0 to 1.
  };
  struct LinkFaults {
    uint64_t reconnections = 0;
    uint64_t corrupt_records = 0;
  };

  std::vector<Rank> ranks;
  // By pair of hosts, whose names are in order.
  std::map<std::pair<std::string, std::string>, LinkFaults> link_faults;
  std::optional<int> straggler;
  std::string stall;  // The report, if an operation has waited long.
};

std::string jobs_text(const std::vector<JobRecord>& records, bool as_json);
std::string status_text(const JobRecord& record, const std::optional<LiveView>& live, bool as_json);

}  // namespace hvd
