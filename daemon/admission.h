// The admission protocol, which a launcher and a standing agent speak before the job's own agent
// takes over. Each message is one line, and kProtocolVersion (proto/greeting.h) covers them:
//
//   launcher                 standing agent
//                       <-   the greeting
//                       <-   AdmissionReply, with the free GPUs
//   ReservationRequest  ->
//                       <-   AdmissionReply
//                       <-   the greeting of the job's agent, and then gRPC
//
// The launcher has every host's first reply before it reserves on any, so it can place ranks by
// what is free, and a host without room refuses before a worker has started anywhere. A launcher
// that resumes a link sends its request at once, and gets the greeting of a relay (proto/resume.h).
//
// For --queue, the launcher first sends every host a request to `wait`, and repeats it as a
// heartbeat. The agent answers each with the job's standing, which it also sends when that changes.
// A launcher that has enough hosts `ready` takes its slots as above. daemon/slot_queue.h has the
// order of the queue.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/event_loop.h"

namespace hvd {

// Either end gives up on a peer that is silent for this many seconds while a job waits.
inline constexpr double kQueueTimeout = 10;

// A job's place in the queues of all agents. Lower ones go first.
struct QueueTicket {
  static constexpr int64_t kMaxNumber = int64_t{1} << 62;

  int64_t number = 0;  // Zero is for a job that has run, and needs a lost host replaced.
  int64_t nonce = 0;   // This orders jobs that have drawn the same number.

  auto operator<=>(const QueueTicket&) const = default;
};

struct ReservationRequest {
  enum class Kind {
    take,
    look,    // `hvdrun check` reserves nothing.
    resume,  // The job has its slots already.
    wait
  };

  Kind kind = Kind::take;
  int slots = 0;
  std::optional<std::vector<std::string>> gpus;  // Without a list, each slot gets any one GPU.
  std::string job_name;
  std::optional<QueueTicket> ticket;  // A job without one comes after all that wait.
};

struct AdmissionReply {
  enum class Kind { admitted, refused, waiting, ready };

  Kind kind = Kind::admitted;
  // Only the GPUs that also have a slot count for these three.
  int free_gpus = 0;        // Those that neither a job nor the queue ahead of the launcher has.
  int unreserved_gpus = 0;  // Those that no job has.
  int all_gpus = 0;
  int64_t last_ticket = 0;  // The highest number that the agent has seen.
  bool is_busy = false;     // The problem ends when other jobs do.
  std::string problem;      // In the answer to `look`, this would have stopped a job.
  std::string fix;

  bool operator==(const AdmissionReply&) const = default;
};

// A socket that carries those lines. It reads nothing beyond them.
class AdmissionChannel {
 public:
  AdmissionChannel(EventLoop& loop, Fd socket) : socket_(loop, std::move(socket)) {}
  AdmissionChannel(const AdmissionChannel&) = delete;

  void send(const ReservationRequest& request);
  void send(const AdmissionReply& reply);
  // A handler gets nullopt if the peer disconnects or sends something else. It may destroy this.
  void await_request(const std::function<void(std::optional<ReservationRequest>)>& handler);
  void await_reply(const std::function<void(std::optional<AdmissionReply>)>& handler);
  Fd release() { return socket_.release(); }

 private:
  using Fields = std::vector<std::string>;

  void send(Fields fields);
  void await(const std::function<void(const Fields&)>& handler);

  Watched socket_;
  std::string line_;
};

}  // namespace hvd
