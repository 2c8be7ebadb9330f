// Records one trace of this host's workers, and hands it to the launcher in parts. It gets the
// operations of Horovod's runtime from the flight recorders, and all else from the workers' Python:
// proto/debugging.h.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>

#include "agent/sampling/operation_reader.h"
#include "agent/sampling/worker_sampler.h"
#include "common/local_listener.h"
#include "proto/control.pb.h"

namespace hvd {

class TraceRecorder {
 public:
  using Samplers = std::map<int, WorkerSampler>;

  // `name` is the start of the socket's name.
  TraceRecorder(EventLoop& loop, Samplers& samplers, const std::string& name,
                const pb::TraceRequest& first);
  ~TraceRecorder();

  [[nodiscard]] const std::string& id() const { return id_; }
  pb::TraceReply answer(const pb::TraceRequest& request);

 private:
  struct Traced {
    std::optional<OperationReader> operations;  // There is none after the stop.
    bool was_asked = false;                     // Its monitor has had the signal.
    std::string records;
  };
  struct Connection {
    Watched socket;
    std::string unread;
    Traced* worker = nullptr;  // It is known after the first line.
    bool is_paused = false;    // The worker's records have to be fetched first.
  };
  using Connections = std::list<Connection>;

  void include_workers(const pb::TraceRequest& request);
  void poll_operations();
  void accept(Fd socket);
  void read(Connections::iterator connection);
  bool greet(Connection& connection);
  void stop();

  EventLoop& loop_;
  Samplers& samplers_;
  std::string id_;
  double sampling_period_;
  std::optional<LocalListener> listener_;  // There is none after the stop.
  std::map<int, Traced> workers_;
  Connections connections_;
  Timer timer_;
};

}  // namespace hvd
