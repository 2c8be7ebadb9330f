// A frame (proto/frames.h) as it travels from the launcher to an agent. The tables of a rendezvous
// have an entry for each rank and go to every host, so a large frame is deflated.
#pragma once

#include <string>
#include <string_view>

namespace hvd {

std::string pack_frame(std::string_view frame);
// Throws if `packed` is malformed.
std::string unpack_frame(std::string_view packed);

}  // namespace hvd
