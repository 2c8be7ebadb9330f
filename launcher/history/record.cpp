#include "launcher/history/record.h"

#include <algorithm>
#include <chrono>
#include <climits>
#include <cmath>

#include "common/strings.h"
#include "config/text/yaml.h"

namespace hvd {
namespace {

// One object of a record. JSON is a part of YAML, so that reader serves.
class Object {
 public:
  explicit Object(const Yaml& node) : node_(node.expect(Yaml::Kind::map, "a JSON object")) {}

  [[nodiscard]] bool has(const char* key) const { return node_.find(key) != nullptr; }

  [[nodiscard]] std::string text(const char* key) const {
    return at(key).expect(Yaml::Kind::scalar, "text").text;
  }

  [[nodiscard]] int integer(const char* key) const {
    return at(key).read("a number",
                        [](const std::string& text) { return parse_count(text, 0, INT_MAX); });
  }

  [[nodiscard]] double time(const char* key) const {
    const auto seconds = parse_real(text(key));
    if (!seconds || *seconds < 0 || *seconds > 1e11) reject(at(key).place, ": expected a time");
    return *seconds;
  }

  [[nodiscard]] const std::vector<Yaml::Ptr>& list(const char* key) const {
    return at(key).expect(Yaml::Kind::list, "a list").items;
  }

 private:
  [[nodiscard]] const Yaml& at(const char* key) const {
    if (!has(key)) reject(node_.place, ": this record lacks '", key, "'");
    return *node_.find(key);
  }

  const Yaml& node_;
};

JobRecord::Rank parse_rank(const Object& object) {
  JobRecord::Rank rank{object.integer("rank"), object.text("host"), object.integer("local_rank"),
                       object.text("state")};
  if (object.has("exit_code")) rank.exit = {.code = object.integer("exit_code")};
  if (object.has("signal")) rank.exit = {.signal = object.integer("signal")};
  return rank;
}

// Takes the ranks' lines out of a record that is laid out as we write it. As one document, those
// of a large job would be over the YAML reader's limits.
std::string cut_ranks(std::string& text) {
  constexpr std::string_view kStart = "\n  \"ranks\": [\n";
  const size_t start = text.find(kStart);
  const size_t end = text.find("}\n  ],\n", start);
  if (end == std::string::npos) return "";
  const size_t first = start + kStart.size();
  std::string lines = text.substr(first, end + 1 - first);
  const auto is_rank = [](const std::string& line) { return line.starts_with("    {\""); };
  if (!std::ranges::all_of(split(lines, '\n'), is_rank)) return "";
  text.erase(first, lines.size());
  return lines;
}

json::Fields rank_fields(const JobRecord::Rank& rank) {
  const bool killed = rank.exit && rank.exit->signal != 0;
  return {{"rank", cat(rank.rank)},
          {"host", json::text(rank.host)},
          {"local_rank", cat(rank.local_rank)},
          {"state", json::text(rank.state)},
          {"exit_code", rank.exit && !killed ? cat(rank.exit->code) : "null"},
          {"signal", killed ? cat(rank.exit->signal) : "null"}};
}

}  // namespace

double wall_time() {
  const std::chrono::duration<double, std::milli> since =
      std::chrono::system_clock::now().time_since_epoch();
  return std::round(since.count()) / 1000;
}

json::Fields summary_fields(const JobRecord& record) {
  return {{"version", cat(kRecordVersion)},
          {"id", json::text(record.id)},
          {"name", json::text_or_null(record.name)},
          {"state", json::text(record.state)},
          {"command", json::texts(record.command)},
          {"workdir", json::text(record.workdir)},
          {"host", json::text(record.host)},
          {"pid", cat(record.pid)},
          {"detached", record.detached ? "true" : "false"},
          {"attempt", cat(record.attempt)},
          {"size", cat(record.size)},
          {"started", cat(record.started)},
          {"updated", cat(record.updated)},
          {"ended", json::number_or_null(record.ended)},
          {"status", json::number_or_null(record.status)},
          {"failed_rank", json::number_or_null(record.failed_rank)},
          {"report", json::text_or_null(record.report)},
          {"output_error", json::text_or_null(record.output_error)}};
}

json::Fields record_fields(const JobRecord& record, const std::vector<json::Fields>& more) {
  std::vector<std::string> ranks;
  for (size_t i = 0; i < record.ranks.size(); ++i) {
    json::Fields fields = rank_fields(record.ranks[i]);
    if (i < more.size()) fields.insert(fields.end(), more[i].begin(), more[i].end());
    ranks.push_back(json::object(fields));
  }
  std::vector<std::string> events;
  events.reserve(record.events.size());
  for (const auto& [time, kind, text] : record.events) {
    events.push_back(json::object(
        {{"time", cat(time)}, {"kind", json::text(kind)}, {"text", json::text(text)}}));
  }
  json::Fields fields = summary_fields(record);
  fields.emplace_back("ranks", json::tall_list(ranks));
  fields.emplace_back("events", json::tall_list(events));
  return fields;
}

JobRecord parse_record(std::string text, const std::string& source, Ranks ranks) {
  const std::string rank_lines = cut_ranks(text);
  const Yaml::Ptr root = parse_yaml(text, source);
  const Object object(*root);
  if (object.integer("version") != kRecordVersion) {
    reject(source, ": this hvdrun reads records of version ", kRecordVersion, ", not ",
           object.text("version"));
  }
  JobRecord record{.id = object.text("id"),
                   .name = object.has("name") ? object.text("name") : "",
                   .state = object.text("state"),
                   .workdir = object.text("workdir"),
                   .host = object.text("host"),
                   .pid = object.integer("pid"),
                   .detached = object.text("detached") == "true",
                   .attempt = object.integer("attempt"),
                   .started = object.time("started"),
                   .updated = object.time("updated"),
                   .report = object.has("report") ? object.text("report") : ""};
  if (object.has("output_error")) record.output_error = object.text("output_error");
  if (object.has("ended")) record.ended = object.time("ended");
  if (object.has("status")) record.status = object.integer("status");
  if (object.has("failed_rank")) record.failed_rank = object.integer("failed_rank");
  for (const auto& word : object.list("command")) {
    record.command.push_back(word->expect(Yaml::Kind::scalar, "text").text);
  }
  for (const auto& rank : object.list("ranks")) record.ranks.push_back(parse_rank(Object(*rank)));
  record.size = static_cast<int>(record.ranks.size());
  for (std::string line : split(rank_lines, '\n')) {
    if (line.empty()) continue;
    ++record.size;
    if (ranks == Ranks::skip) continue;
    if (line.ends_with(',')) line.pop_back();
    const Yaml::Ptr rank = parse_yaml(line, cat(source, ", entry ", record.size, " of ranks"));
    record.ranks.push_back(parse_rank(Object(*rank)));
  }
  for (const auto& item : object.list("events")) {
    const Object event(*item);
    record.events.push_back({event.time("time"), event.text("kind"), event.text("text")});
  }
  return record;
}

}  // namespace hvd
