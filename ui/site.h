// What `hvdrun ui` serves, and to whom. The page's own files are the same for everybody, and all
// that is about jobs needs the token. The page reads that from its URL's fragment, which a browser
// sends to no server, and sends it in a header: a cookie would also go to the host's other ports.
#pragma once

#include <string>

#include "http/server.h"

namespace hvd {

HttpServer serve_site(Fd listener, const std::string& token);

}  // namespace hvd
