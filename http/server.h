// An HTTP server for GET requests, which is Boost.Beast on threads of its own. No client can take
// more than a bounded share of the process: a request has a size limit, a connection has a
// deadline, connections are accepted at a limited rate, and one too many replaces the oldest.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/fd.h"

namespace hvd {

struct HttpRequest {
  std::string path;
  std::map<std::string, std::string> query;  // Its names and values are decoded.
  std::string host;
  std::string authorization;
};

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string type = "text/plain; charset=utf-8";
};

class HttpServer {
 public:
  // The handler runs on the server's threads. While it blocks, so do its thread's connections.
  using Handler = std::function<HttpResponse(const HttpRequest&)>;
  struct Options {
    int threads = 1;
    std::map<std::string, std::string> headers;  // Every response has these.
  };

  // `listener` is non-blocking.
  HttpServer(Fd listener, const Options& options, const Handler& handler);
  // Waits for the handlers that are running.
  ~HttpServer();

 private:
  class Thread;
  Fd listener_;
  std::vector<std::unique_ptr<Thread>> threads_;
};

}  // namespace hvd
