// Gathers the answers of a TraceRelay, and writes them in the Trace Event Format, which Perfetto
// opens. Each rank is a process there, with tracks for its collectives and its Python threads.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "launcher/monitor/host_clock.h"

namespace hvd {

class Trace {
 public:
  struct Summary {
    size_t ranks = 0;
    size_t collectives = 0;
    size_t samples = 0;
    double seconds = 0;
    std::map<std::string, HostClock> clocks;  // By host.
    std::vector<std::string> warnings;
  };

  // The file has about `max_bytes` at most. Each of the `ranks` gets an equal share for its
  // collectives, and one for its stacks.
  Trace(size_t max_bytes, size_t ranks);

  void add(std::string_view answer);
  // Whether each host of the last answer has sent all.
  [[nodiscard]] bool is_complete() const { return is_complete_; }
  // Passes the file's text to `out` in parts. Call it once.
  Summary write(const std::function<void(std::string_view)>& out);

 private:
  using Fields = std::vector<std::string>;
  struct Slice {
    int64_t begin = 0;
    int64_t end = 0;
    const std::string* text = nullptr;  // Its name and its arguments, as members of a JSON object.
  };
  struct Thread {
    std::vector<Slice> slices;  // A caller comes before what it calls.
    std::vector<size_t> stack;  // The slices of the last sample, outermost first.
  };
  struct Process {
    std::vector<Slice> collectives;
    std::map<std::string, Thread> threads;
    size_t collective_bytes = 0;
    size_t stack_bytes = 0;
  };
  using ProcessKey = std::tuple<int, std::string, int>;  // The rank, its host and its worker.

  void add_host(const Fields& fields);
  void add_record(const ProcessKey& key, const Fields& fields);
  void add_collective(Process& process, const Fields& fields);
  void add_sample(Process& process, const Fields& fields);
  [[nodiscard]] std::string events_of(int pid, const ProcessKey& key, Process& process) const;
  [[nodiscard]] std::vector<std::string> warnings();

  size_t share_;
  std::map<std::string, HostClock> clocks_;
  std::map<ProcessKey, Process> processes_;
  std::set<std::string> texts_;
  std::map<std::string, std::set<int>> warnings_;  // The ranks that each is about.
  std::set<std::string> unfinished_hosts_;
  int64_t begin_ = 0;  // These two are on the launcher's clock.
  int64_t end_ = 0;
  size_t samples_ = 0;
  bool is_complete_ = false;
};

}  // namespace hvd
