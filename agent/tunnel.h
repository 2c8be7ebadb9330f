// Lets a Python driver reach agents that Ray or Spark starts for it. The call-back's TLS carries
// every connection, and the driver only pairs them up, so a driver that is busy delays no
// heartbeat. python/horovod/_cluster/ is the other side of all three commands.
#pragma once

#include <string_view>

namespace hvd {

// If `argument` names one of these, plays that part and exits. HVDRUN_TUNNEL holds the parameter.
//
// --internal-tunnel-listen  "loopback" or "any". Standard input is a packet socket, which gets the
//                           ticket, and then a descriptor for each caller that has proved itself.
// --internal-tunnel-call    The ticket. Joins the standard streams to a call, for as long as
//                           something reads standard error.
// --internal-tunnel-reach   The driver's local socket, a blank and a host. The launcher's
// substitute
//                           for ssh: joins the standard streams to the call that the driver hands
//                           it.
void run_tunnel_command(std::string_view argument);

}  // namespace hvd
