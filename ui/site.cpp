#include "ui/site.h"

#include <openssl/crypto.h>

#include "common/strings.h"
#include "ui/job_api.h"
#include "ui/page_files.h"

namespace hvd {
namespace {

// A search of a long log holds one, and the page asks for three things at a time.
constexpr int kThreads = 4;

constexpr const char* kContentPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

// A foreign site can make its own name resolve to loopback, but its requests still carry that
// name. The port is not checked, because ssh may forward another.
bool is_loopback_name(const std::string& host) {
  const std::string name = lower_case(host.ends_with(']') ? host : host.substr(0, host.rfind(':')));
  return name == "127.0.0.1" || name == "localhost" || name == "[::1]";
}

bool has_token(const HttpRequest& request, const std::string& token) {
  const std::string expected = "Bearer " + token;
  return request.authorization.size() == expected.size() &&
         CRYPTO_memcmp(request.authorization.data(), expected.data(), expected.size()) == 0;
}

std::string type_of(const std::string& name) {
  if (name.ends_with(".html")) return "text/html; charset=utf-8";
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  return name.ends_with(".svg") ? "image/svg+xml" : HttpResponse().type;
}

HttpResponse answer(const std::string& token, const HttpRequest& request) {
  if (!is_loopback_name(request.host)) return {403, "use the address 127.0.0.1 or localhost\n"};
  if (request.path.starts_with("/api/")) {
    if (!has_token(request, token)) return {403, "the token is missing or wrong\n"};
    return answer_about_jobs(request);
  }
  const std::string name = request.path.size() > 1 ? request.path.substr(1) : "index.html";
  const auto file = page_file(name);
  if (!file) return {404, "there is no such page\n"};
  return {200, std::string(*file), type_of(name)};
}

}  // namespace

HttpServer serve_site(Fd listener, const std::string& token) {
  return {std::move(listener),
          {.threads = kThreads,
           .headers = {{"Cache-Control", "no-store"},
                       {"Content-Security-Policy", kContentPolicy},
                       {"Cross-Origin-Opener-Policy", "same-origin"},
                       {"Cross-Origin-Resource-Policy", "same-origin"},
                       {"Referrer-Policy", "no-referrer"},
                       {"X-Content-Type-Options", "nosniff"}}},
          std::bind_front(answer, token)};
}

}  // namespace hvd
