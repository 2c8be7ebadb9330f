// Passes the requests of `hvdrun trace` to the agents, and their records back. That command keeps
// the trace and converts its times, so the launcher holds one bounded part and parses nothing.
//
// An answer has the records of proto/debugging.h, and these lines, also with tabs between fields:
//
//   host, its name, when it was asked, its clock, when it answered, and whether it has finished
//   rank, the rank and the worker that the following records are of
//   silent, the name of a host that owes a reply
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "launcher/hosts/host_pool.h"

namespace hvd {

class TraceRelay {
 public:
  using Answer = std::function<void(const std::string&)>;
  struct Request {
    std::string id;
    double seconds = 0;  // The length of the whole trace.
    bool stop = false;
  };
  struct Worker {
    int id = 0;
    int host = 0;
  };

  TraceRelay(EventLoop& loop, HostPool& pool, std::function<int(int worker)> rank_of);

  // `workers` are those of the request's ranks. It throws if another trace is being recorded.
  void request(const Request& request, const std::vector<Worker>& workers, Answer answer);
  void on_reply(int host, const pb::TraceReply& reply);
  void host_lost(int host);

 private:
  void answer();

  HostPool& pool_;
  std::function<int(int)> rank_of_;
  std::string id_;
  uint64_t round_ = 0;               // Counts the traces.
  int64_t busy_until_ = 0;           // The present trace counts as abandoned after that.
  std::map<int, int64_t> asked_at_;  // By host, for those that owe a reply.
  std::string text_;
  Answer answer_;
  Timer deadline_;
};

}  // namespace hvd
