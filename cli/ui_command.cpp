#include "cli/ui_command.h"

#include <cstdlib>

#include "common/io.h"
#include "common/random.h"
#include "common/tcp.h"
#include "daemon/host.h"
#include "launcher/history/store.h"
#include "launcher/output/log.h"
#include "ui/site.h"

namespace hvd {
namespace {

constexpr size_t kTokenBytes = 16;

// It starts no browser, because other users could read the token in that one's command line.
Outcome serve(const SubcommandArguments& arguments) {
  int port = 0;
  arguments.with("--port", [&](const std::string& text) { port = parse_count(text, 0, 65535); });
  const std::string job = arguments.operand.empty() ? "" : find_job(arguments.operand).record.id;
  Fd listener = listen_at({"127.0.0.1", port});
  port = bound_port(listener.get());
  const std::string token = random_hex(kTokenBytes);
  const HttpServer server = serve_site(std::move(listener), token);
  const std::string url =
      cat("http://127.0.0.1:", port, "/#token=", token, job.empty() ? "" : "&job=", job);
  const std::string json =
      cat(R"({"url": ")", url, R"(", "port": )", port, R"(, "token": ")", token, R"("})");
  if (!write_all(STDOUT_FILENO, (arguments.has("--json") ? json : url) + '\n')) {
    fail_errno("cannot write the output");
  }
  log_notice("open that in a browser; Ctrl-C ends the page, and no job");
  if (std::getenv("SSH_CONNECTION") != nullptr) {
    log_notice(cat("on your own machine, first run ssh -N -L ", port, ":127.0.0.1:", port, ' ',
                   host_name()));
  }
  for (;;) ::pause();
}

}  // namespace

Subcommand ui_subcommand() {
  return {"ui",
          "[JOB]",
          "Serves a page about your jobs on loopback, and prints its address. With JOB, an id, its "
          "start or a name, the address leads to that job.",
          {{{"--port"}, "", {"PORT"}, "The port to listen on", "any free one"},
           {{"--json"}, "", {}, "Print JSON"}},
          serve};
}

}  // namespace hvd
