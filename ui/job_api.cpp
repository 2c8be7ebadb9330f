#include "ui/job_api.h"

#include <algorithm>
#include <climits>

#include "common/address.h"
#include "common/strings.h"
#include "config/text/values.h"
#include "launcher/history/control_socket.h"
#include "launcher/history/json.h"
#include "launcher/history/log_reader.h"
#include "launcher/history/series.h"
#include "launcher/history/store.h"
#include "launcher/monitor/log_view.h"
#include "launcher/monitor/status_view.h"
#include "ui/series_summary.h"

namespace hvd {
namespace {

constexpr std::chrono::seconds kAnswerTimeout{2};
constexpr int kMaxLines = 10'000;
constexpr size_t kMaxLineBytes = 4096;

// The page shows durations by this machine's clock, which the browser's may not agree with.
HttpResponse json_response(const std::string& members) {
  return {200, cat(R"({"now":)", wall_time(), ',', members, '}'), "application/json"};
}

// Hands the parameter's value, unless it is absent or empty, to `use`, whose errors then name it.
void with(const HttpRequest& request, const char* name,
          const std::function<void(const std::string&)>& use) {
  const auto found = request.query.find(name);
  if (found == request.query.end() || found->second.empty()) return;
  prefix_errors(name, [&] { use(found->second); });
}

double parse_time(const std::string& text) {
  const std::optional<double> time = parse_real(text);
  if (!time) reject("expected seconds since 1970, not ", in_quotes(text));
  return *time;
}

HttpResponse all_jobs() {
  std::vector<std::string> problems;
  std::vector<JobRecord> records;
  for (StoredJob& job : list_jobs(problems)) records.push_back(std::move(job.record));
  return json_response(
      cat(R"("jobs":)", jobs_text(records, true), R"(,"problems":)", format_json(problems)));
}

HttpResponse status_of(const StoredJob& job) {
  std::optional<std::string> status;
  std::string notice;
  if (is_active(job.record) && job.record.host != host_name()) {
    notice = cat("its launcher is on ", job.record.host, ", so run hvdrun ui there");
  } else if (is_active(job.record)) {
    status = ControlClient(job.record).ask(request::kLatestJson, kAnswerTimeout);
    if (!status) notice = "its launcher does not answer, and may be suspended or an older hvdrun";
  }
  if (!status) {
    const JobRecord record = load_record(job.folder, Ranks::read);
    if (!is_active(record)) notice.clear();
    status = status_text(record, std::nullopt, true);
  }
  return json_response(cat(R"("job":)", *status, R"(,"notice":)", format_json(or_null(notice))));
}

HttpResponse series_of(const StoredJob& job, const HttpRequest& request) {
  SeriesQuery query;
  with(request, "from", [&](const std::string& text) { query.from = parse_time(text); });
  with(request, "to", [&](const std::string& text) { query.to = parse_time(text); });
  with(request, "rank",
       [&](const std::string& text) { query.rank = parse_count(text, 0, INT_MAX); });
  return json_response(R"("series":)" + summarize_series(Series(read_series(job)), query));
}

HttpResponse logs_of(const StoredJob& job, const HttpRequest& request) {
  size_t wanted = 200;
  std::vector<std::string> lines;
  std::vector<std::string> notices;
  LogQuery query{.notify = [&](const std::string& text) { notices.push_back(text); },
                 .has_enough = [&] { return lines.size() > wanted; }};
  LogView::Options shown;
  with(request, "lines",
       [&](const std::string& text) { wanted = parse_count(text, 1, kMaxLines); });
  with(request, "since", [&](const std::string& text) { query.since = parse_time(text); });
  with(request, "grep", [&](const std::string& text) { shown.pattern.emplace(text); });
  with(request, "merge", [&](const std::string&) { shown.merges = true; });
  with(request, "rank", [&](const std::string& text) {
    for (const int rank : parse_ranks(text)) query.ranks.insert(rank);
  });
  // One line more than is wanted shows whether there are more.
  if (!query.since) shown.tail = wanted + 1;
  LineSplitter splitter;
  const auto keep = [&](std::string text) {
    std::ranges::replace(text, '\r', '\n');
    for (const std::string& line : split(text, '\n')) {
      if (line.empty() || lines.size() > wanted) continue;
      lines.push_back(line.size() > kMaxLineBytes ? line.substr(0, kMaxLineBytes) + "..." : line);
    }
  };
  LogView view(std::move(shown), [&](std::string_view bytes) { keep(splitter.feed(bytes, "")); });
  read_logs(job.folder, query, [&view](std::string_view bytes) { view.feed(bytes); });
  view.finish();
  keep(splitter.finish(""));
  const bool has_more = lines.size() > wanted;
  if (has_more) lines.erase(query.since ? lines.end() - 1 : lines.begin());
  return json_response(R"("logs":)" +
                       format_json({{"lines", lines}, {"more", has_more}, {"notices", notices}}));
}

}  // namespace

HttpResponse answer_about_jobs(const HttpRequest& request) {
  if (request.path == "/api/jobs") return all_jobs();
  const std::vector<std::string> parts = split(request.path, '/');
  if (parts.size() >= 4 && parts[2] == "jobs" && !parts[3].empty()) {
    const StoredJob job = find_job(parts[3]);
    if (parts.size() == 4) return status_of(job);
    if (parts.size() == 5 && parts[4] == "series") return series_of(job, request);
    if (parts.size() == 5 && parts[4] == "logs") return logs_of(job, request);
  }
  return {404, "there is no such page\n"};
}

}  // namespace hvd
