// What `hvdrun jobs` and `hvdrun status` print.
#pragma once

#include <array>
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
    std::optional<uint64_t> steps;
    std::optional<double> step_rate;
    std::optional<double> cpu;       // The cores that it keeps busy.
    std::optional<uint64_t> memory;  // Resident bytes.
    std::optional<double> gpu;       // From 0 to 1.
    std::optional<uint64_t> gpu_memory;
    bool straggler = false;  // It has been slow for the straggler time.

    // In the order of Series::Measure.
    [[nodiscard]] std::array<std::optional<double>, 6> measures() const {
      return {step_rate, waiting, cpu, memory, gpu, gpu_memory};
    }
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

// Returns what status_text() has put in JSON, or nothing if that had no live view.
std::optional<LiveView> parse_live_view(const std::string& json);

// These are parts of the status. The table is empty if the job has had no incident.
std::string rank_state(const JobRecord& record, const std::optional<LiveView>& live, size_t rank);
std::string state_text(const JobRecord& record);
std::string goodput_text(const JobRecord& record);
std::string incident_table(const JobRecord& record, size_t most);
// What a job says of its time when it ends.
std::vector<std::string> closing_lines(const JobRecord& record);

std::string jobs_text(const std::vector<JobRecord>& records, bool as_json);
std::string status_text(const JobRecord& record, const std::optional<LiveView>& live, bool as_json);

}  // namespace hvd
