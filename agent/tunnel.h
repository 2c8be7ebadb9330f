// Lets a Python driver reach agents that Ray or Spark starts for it. Every connection is a reverse
// connection over TLS, and the driver only pairs them up, so a driver that is busy delays no
// heartbeat. python/horovod/_cluster/ is the other side of all three commands.
#pragma once

#include <string_view>

namespace hvd {

// If `argument` names one of these commands, runs it and exits. HVDRUN_TUNNEL holds the parameter.
//
// --internal-tunnel-listen  "loopback" or "any". Standard input is a packet socket, which gets the
//                           ticket, and then a descriptor for each authenticated client.
// --internal-tunnel-call    The ticket. Joins the standard streams to a connection, for as long as
//                           something reads standard error.
// --internal-tunnel-reach   The driver's local socket, a blank and a host. In place of ssh, it
//                           joins the standard streams to the connection that the driver passes.
void run_tunnel_command(std::string_view argument);

}  // namespace hvd
