// What a launcher and a standing agent say before the job's own agent takes over the connection.
// Each is one line, and kProtocolVersion (proto/greeting.h) covers them:
//
//   launcher       standing agent
//             <-   the greeting
//             <-   Answer, with the free GPUs
//   Claim     ->
//             <-   Answer
//             <-   the greeting of the job's agent, and then gRPC
//
// The launcher hears from every host before it claims on any, so it can place ranks by what is
// free, and a host without room refuses before a worker has started anywhere.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/event_loop.h"

namespace hvd {

struct Claim {
  int slots = 0;
  std::optional<std::vector<std::string>> gpus;  // None: any, one for each slot.
  bool only_looking = false;                     // For `hvdrun check`, which takes nothing.
  std::string job_name;
};

struct Answer {
  bool go_on = true;
  int free_gpus = 0;
  std::string problem;  // With `go_on`, what would stop a job that is only looking.
  std::string fix;
};

// A socket that carries those lines. It reads nothing beyond them.
class AdmissionLine {
 public:
  AdmissionLine(EventLoop& loop, Fd socket) : socket_(loop, std::move(socket)) {}
  AdmissionLine(const AdmissionLine&) = delete;

  void send(const Claim& claim);
  void send(const Answer& answer);
  // A handler gets nothing if the peer hangs up or says something else. It may destroy this.
  void await_claim(const std::function<void(std::optional<Claim>)>& handler);
  void await_answer(const std::function<void(std::optional<Answer>)>& handler);
  Fd release() { return socket_.release(); }

 private:
  using Fields = std::vector<std::string>;

  void send(Fields fields);
  void await(const std::function<void(const Fields&)>& handler);

  Watched socket_;
  std::string line_;
};

}  // namespace hvd
