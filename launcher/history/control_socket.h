// How `hvdrun status`, `stacks` and `stop` reach a job's launcher, on its machine and as its user.
// A request is one line, and its answer is text that ends with a zero byte. The launcher makes the
// text, so the two ends need not be of the same version.
#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <optional>
#include <string>

#include "common/local_listener.h"
#include "launcher/history/record.h"

namespace hvd {

namespace request {
inline constexpr std::string_view kStatus = "status";
inline constexpr std::string_view kStatusJson = "status json";
// These two are answered at once, from what the launcher polls anyway. The first is as kStatusJson.
inline constexpr std::string_view kLatestJson = "latest json";
inline constexpr std::string_view kSeries = "series";
// A blank and a list of ranks may follow these two. An answer that starts with kRefusal is an
// error.
inline constexpr std::string_view kStacks = "stacks";
inline constexpr std::string_view kStacksJson = "stacks-json";
inline constexpr std::string_view kRefusal = "error: ";
// A blank and a position follow, as for Prompt::Source. The answer is the end, a blank, 1 if a line
// is wanted or else 0, a line end, and the text.
inline constexpr std::string_view kPromptView = "prompt-view";
// The position follows, and unless the input ends a blank and the line. The answer is a position,
// or nothing.
inline constexpr std::string_view kPromptInput = "prompt-input";
// These follow with blanks: an id, the seconds, `go` or `stop`, and any list of ranks. The answer
// is that of a TraceRelay, or a refusal.
inline constexpr std::string_view kTrace = "trace";
inline constexpr std::string_view kStop = "stop";
inline constexpr std::string_view kKill = "kill";
}  // namespace request

class ControlServer {
 public:
  using Answer = std::function<void(const std::string&)>;
  using Handler = std::function<void(const std::string& request, Answer)>;

  ControlServer(EventLoop& loop, const std::string& id, int epoch, Handler handler);

 private:
  struct Client {
    Watched socket;
    std::string request;
  };

  void accept(Fd socket);
  void read(const std::shared_ptr<Client>& client);

  EventLoop& loop_;
  Handler handler_;
  LocalListener listener_;
  std::list<std::shared_ptr<Client>> clients_;
};

bool launcher_listens(const JobRecord& record);

class ControlClient {
 public:
  explicit ControlClient(const JobRecord& record);

  // Returns nullopt if the launcher is gone, or is silent for `timeout`.
  std::optional<std::string> ask(std::string_view request, std::chrono::seconds timeout);
  // Returns when the launcher has ended.
  void await_end();

 private:
  Fd socket_;
};

}  // namespace hvd
