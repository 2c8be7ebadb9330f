// How an agent is started and recognised. Nothing here may ever change but the number, so that any
// two versions can tell that they differ.
#pragma once

#include <string>
#include <string_view>

#include "common/text.h"

namespace hvd {

inline constexpr int kProtocolVersion = 15;

// The only argument of an agent whose launcher is at its standard input and output.
inline constexpr const char* kAgentArgument = "--internal-agent";
// The only argument of an agent that connects back to its launcher (rpc/reverse_connection.h).
inline constexpr const char* kCallBackArgument = "--internal-agent-call-back";
// The same two for a process that only relays to an agent that runs already (proto/resume.h).
inline constexpr const char* kRelayArgument = "--internal-agent-relay";
inline constexpr const char* kCallBackRelayArgument = "--internal-agent-relay-call-back";

// An agent's first line is this, then its protocol version, its release and, if it calls back, its
// host's name, with blanks between. gRPC follows.
inline constexpr std::string_view kGreeting = "hvdrun-agent-greets";

inline std::string greeting_line(const std::string& host) {
  return cat(kGreeting, ' ', kProtocolVersion, ' ', HVDRUN_VERSION, ' ', host, '\n');
}

}  // namespace hvd
