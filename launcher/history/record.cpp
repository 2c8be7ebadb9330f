#include "launcher/history/record.h"

#include <chrono>
#include <climits>
#include <cmath>

#include "config/text/values.h"
#include "launcher/history/json.h"

namespace hvd {
namespace {

constexpr double kMaxSeconds = 1e11;

bool has(const Json& object, const char* key) {
  return object.contains(key) && !object[key].is_null();
}

// The library's own error for a wrong type would not name the key.
std::string text_at(const Json& object, const char* key) {
  if (!object.at(key).is_string()) reject("'", key, "' must be text");
  return object[key];
}

// The library would wrap a number that is out of range, and round a fraction.
int integer_at(const Json& object, const char* key) {
  const Json& value = object.at(key);
  if (!value.is_number_unsigned() || value.get<uint64_t>() > INT_MAX) {
    reject("'", key, "' must be a whole number");
  }
  return value;
}

double time_at(const Json& object, const char* key) {
  const double seconds = object.at(key).is_number() ? object[key].get<double>() : -1;
  if (seconds < 0 || seconds > kMaxSeconds) reject("'", key, "' must be a time");
  return seconds;
}

// The library would iterate over a single value as over a list.
const Json::array_t& list_at(const Json& object, const char* key) {
  if (!object.at(key).is_array()) reject("'", key, "' must be a list");
  return object[key].get_ref<const Json::array_t&>();
}

JobRecord::Rank rank_from(const Json& object) {
  JobRecord::Rank rank{integer_at(object, "rank"), text_at(object, "host"),
                       integer_at(object, "local_rank"), text_at(object, "state")};
  if (has(object, "exit_code")) rank.exit = {.code = integer_at(object, "exit_code")};
  if (has(object, "signal")) rank.exit = {.signal = integer_at(object, "signal")};
  return rank;
}

TypedLine typed_from(const Json& object) {
  TypedLine typed{.words = object.at("words"),
                  .command = object.at("command"),
                  .directory = text_at(object, "directory")};
  for (const Json& variable : list_at(object, "variables")) {
    const int word = integer_at(variable, "word");
    if (word >= std::ssize(typed.words)) reject("'word' must be the index of a word");
    typed.variables[word] = text_at(variable, "name");
  }
  return typed;
}

Json typed_json(const TypedLine& typed) {
  if (typed.words.empty()) return {};
  Json variables = Json::array();
  for (const auto& [word, name] : typed.variables) {
    variables.push_back({{"name", name}, {"word", word}});
  }
  return {{"words", typed.words},
          {"variables", variables},
          {"command", typed.command},
          {"directory", typed.directory}};
}

Goodput goodput_from(const Json& object) {
  return {time_at(object, "waiting"),    time_at(object, "starting"),   time_at(object, "training"),
          time_at(object, "lost"),       time_at(object, "recovering"), time_at(object, "stalled"),
          integer_at(object, "failures")};
}

Incident incident_from(const Json& object) {
  return {.time = time_at(object, "time"),
          .kind = text_at(object, "kind"),
          .cause = text_at(object, "cause"),
          .report = has(object, "report") ? text_at(object, "report") : "",
          .duration = time_at(object, "duration"),
          .ongoing = object.at("ongoing"),
          .cost = time_at(object, "cost"),
          .lost = time_at(object, "lost")};
}

// A clock that was set back, or a worker's stray write, must not make the record unreadable.
double stored(double seconds) {
  return seconds > 0 ? std::round(std::min(seconds, kMaxSeconds) * 1000) / 1000 : 0;
}

Json goodput_json(const Goodput& goodput) {
  return {{"waiting", stored(goodput.waiting)},
          {"starting", stored(goodput.starting)},
          {"training", stored(goodput.training)},
          {"lost", stored(goodput.lost)},
          {"recovering", stored(goodput.recovering)},
          {"stalled", stored(goodput.stalled)},
          {"failures", goodput.failures}};
}

Json incident_json(const Incident& incident) {
  return {{"time", stored(incident.time)},
          {"kind", incident.kind},
          {"cause", incident.cause},
          {"report", or_null(incident.report)},
          {"duration", stored(incident.duration)},
          {"ongoing", incident.ongoing},
          {"cost", stored(incident.cost)},
          {"lost", stored(incident.lost)}};
}

JobRecord record_from(const Json& object, Ranks ranks) {
  if (const int version = integer_at(object, "version"); version != kRecordVersion) {
    reject("this hvdrun reads records of version ", kRecordVersion, ", not ", version);
  }
  JobRecord record{.id = text_at(object, "id"),
                   .state = text_at(object, "state"),
                   .command = object.at("command"),
                   .workdir = text_at(object, "workdir"),
                   .host = text_at(object, "host"),
                   .pid = integer_at(object, "pid"),
                   .detached = object.at("detached"),
                   .attempt = integer_at(object, "attempt"),
                   .size = static_cast<int>(list_at(object, "ranks").size()),
                   .started = time_at(object, "started"),
                   .updated = time_at(object, "updated")};
  if (has(object, "name")) record.name = text_at(object, "name");
  if (has(object, "epoch")) record.epoch = integer_at(object, "epoch");
  if (has(object, "orphan_timeout")) record.orphan_timeout = time_at(object, "orphan_timeout");
  if (has(object, "report")) record.report = text_at(object, "report");
  if (has(object, "output_error")) record.output_error = text_at(object, "output_error");
  if (has(object, "typed")) record.typed = typed_from(object["typed"]);
  if (has(object, "ended")) record.ended = time_at(object, "ended");
  if (has(object, "status")) record.status = integer_at(object, "status");
  if (has(object, "failed_rank")) record.failed_rank = integer_at(object, "failed_rank");
  if (ranks == Ranks::read) {
    for (const Json& rank : list_at(object, "ranks")) record.ranks.push_back(rank_from(rank));
  }
  for (const Json& event : list_at(object, "events")) {
    record.events.push_back(
        {time_at(event, "time"), text_at(event, "kind"), text_at(event, "text")});
  }
  if (has(object, "goodput")) record.goodput = goodput_from(object["goodput"]);
  if (has(object, "incidents")) {
    for (const Json& each : list_at(object, "incidents"))
      record.incidents.push_back(incident_from(each));
  }
  return record;
}

}  // namespace

double wall_time() {
  const std::chrono::duration<double, std::milli> since =
      std::chrono::system_clock::now().time_since_epoch();
  return std::round(since.count()) / 1000;
}

Json summary_json(const JobRecord& record) {
  return {{"version", kRecordVersion},
          {"id", record.id},
          {"name", or_null(record.name)},
          {"state", record.state},
          {"command", record.command},
          {"workdir", record.workdir},
          {"host", record.host},
          {"pid", record.pid},
          {"detached", record.detached},
          {"epoch", record.epoch},
          {"orphan_timeout", record.orphan_timeout},
          {"attempt", record.attempt},
          {"size", record.size},
          {"started", record.started},
          {"updated", record.updated},
          {"ended", or_null(record.ended)},
          {"status", or_null(record.status)},
          {"failed_rank", or_null(record.failed_rank)},
          {"report", or_null(record.report)},
          {"output_error", or_null(record.output_error)},
          {"typed", typed_json(record.typed)},
          {"goodput", record.goodput ? goodput_json(*record.goodput) : Json()}};
}

Json record_json(const JobRecord& record) {
  Json object = summary_json(record);
  object["ranks"] = Json::array();
  object["events"] = Json::array();
  for (const JobRecord::Rank& rank : record.ranks) {
    const bool killed = rank.exit && rank.exit->signal != 0;
    object["ranks"].push_back({{"rank", rank.rank},
                               {"host", rank.host},
                               {"local_rank", rank.local_rank},
                               {"state", rank.state},
                               {"exit_code", rank.exit && !killed ? Json(rank.exit->code) : Json()},
                               {"signal", killed ? Json(rank.exit->signal) : Json()}});
  }
  for (const auto& [time, kind, text] : record.events) {
    object["events"].push_back({{"time", time}, {"kind", kind}, {"text", text}});
  }
  object["incidents"] = record.goodput ? Json::array() : Json();
  for (const Incident& each : record.incidents) object["incidents"].push_back(incident_json(each));
  return object;
}

std::string format_record(const JobRecord& record) {
  return format_json(record_json(record));
}

JobRecord parse_record(const std::string& text, const std::string& source, Ranks ranks) {
  try {
    return prefix_errors(source, [&] { return record_from(Json::parse(text), ranks); });
  } catch (const Json::exception& error) {
    reject(source, " is not a job's record: ", error.what());
  }
}

}  // namespace hvd
