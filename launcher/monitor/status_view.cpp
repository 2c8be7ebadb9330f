#include "launcher/monitor/status_view.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "common/error.h"
#include "common/strings.h"
#include "common/text.h"
#include "launcher/history/json.h"
#include "launcher/monitor/formats.h"

namespace hvd {
namespace {

using Rows = std::vector<std::vector<std::string>>;

constexpr std::pair<const char*, std::optional<double> LiveView::Rank::*> kRealFields[] = {
    {"rate", &LiveView::Rank::rate},
    {"waiting", &LiveView::Rank::waiting},
    {"step_rate", &LiveView::Rank::step_rate},
    {"cpu", &LiveView::Rank::cpu},
    {"gpu", &LiveView::Rank::gpu}};
constexpr size_t kMaxClosingIncidents = 5;
// The table of a larger job has only the first ranks of each state, and those that are to blame.
constexpr size_t kMaxRankRows = 256;
constexpr int kRowsOfState = 8;

std::string run_time(const JobRecord& record) {
  const double end = record.ended.value_or(record.state == "lost" ? record.updated : wall_time());
  return duration_text(std::floor(end - record.started));
}

std::string state_of(const JobRecord& record) {
  return record.state == "failed" && record.status ? cat("failed (", *record.status, ')')
                                                   : record.state;
}

std::string command_of(const JobRecord& record) {
  return shell_join(record.typed.command.empty() ? record.command : record.typed.command);
}

double rounded(double value, double scale) {
  return std::round(value * scale) / scale;
}

struct ChosenRanks {
  std::vector<size_t> shown;
  std::map<std::string, int> left_out;  // By state.
};

ChosenRanks choose_ranks(const JobRecord& record, const std::optional<LiveView>& live) {
  ChosenRanks chosen;
  std::map<std::pair<std::string, bool>, int> seen;  // By state, with stragglers apart.
  for (size_t i = 0; i < record.ranks.size(); ++i) {
    const int rank = record.ranks[i].rank;
    const std::string state = rank_state(record, live, i);
    const bool is_blamed = record.failed_rank == rank || (live && live->straggler == rank);
    const bool is_among_first = ++seen[{state, live && live->ranks[i].straggler}] <= kRowsOfState;
    if (record.ranks.size() <= kMaxRankRows || is_among_first || is_blamed) {
      chosen.shown.push_back(i);
    } else {
      ++chosen.left_out[state];
    }
  }
  return chosen;
}

std::string rank_table(const JobRecord& record, const std::optional<LiveView>& live) {
  Rows rows{{"RANK", "HOST", "STATE"}};
  const bool has_gpus = live && std::ranges::any_of(live->ranks, [](const LiveView::Rank& rank) {
                          return rank.gpu.has_value();
                        });
  if (live)
    rows[0].insert(rows[0].end(), {"PID", "OPS", "OPS/S", "WAITING", "STEPS/S", "CPU", "MEMORY"});
  if (has_gpus) rows[0].insert(rows[0].end(), {"GPU", "GPU MEMORY"});
  if (live) rows[0].emplace_back("OPERATION");
  const auto [shown, left_out] = choose_ranks(record, live);
  for (const size_t i : shown) {
    const JobRecord::Rank& rank = record.ranks[i];
    auto& row =
        rows.emplace_back(std::vector{cat(rank.rank), rank.host, rank_state(record, live, i)});
    if (live) {
      const LiveView::Rank& live_rank = live->ranks.at(i);
      row.push_back(live_rank.pid ? cat(*live_rank.pid) : "-");
      row.push_back(live_rank.operations ? cat(*live_rank.operations) : "-");
      row.push_back(live_rank.rate ? cat(rounded(*live_rank.rate, 10)) : "-");
      row.insert(row.end(), {percent_text(live_rank.waiting), number_text(live_rank.step_rate),
                             percent_text(live_rank.cpu), bytes_text(live_rank.memory)});
      if (has_gpus)
        row.insert(row.end(), {percent_text(live_rank.gpu), bytes_text(live_rank.gpu_memory)});
      row.push_back(live_rank.operation.empty() ? "-" : one_line(live_rank.operation, 60));
    }
  }
  std::string table = format_table(rows);
  for (const auto& [state, count] : left_out)
    table += cat("and ", count, " more, which --json lists: ", state, '\n');
  return table;
}

std::string link_fault_table(const LiveView& live) {
  Rows rows{{"BETWEEN", "AND", "RECONNECTIONS", "CORRUPT RECORDS"}};
  for (const auto& [hosts, faults] : live.link_faults) {
    rows.push_back({one_line(hosts.first), one_line(hosts.second), cat(faults.reconnections),
                    cat(faults.corrupt_records)});
  }
  return format_table(rows);
}

std::string status_json(const JobRecord& record, const std::optional<LiveView>& live) {
  LiveView view = live.value_or(LiveView{});
  view.ranks.resize(record.ranks.size());
  Json status = record_json(record);
  for (size_t i = 0; i < view.ranks.size(); ++i) {
    const LiveView::Rank& rank = view.ranks[i];
    Json& item = status["ranks"][i];
    item["activity"] = or_null(rank.activity);
    item["operation"] = or_null(rank.operation);
    item["pid"] = or_null(rank.pid);
    item["operations"] = or_null(rank.operations);
    item["steps"] = or_null(rank.steps);
    item["memory"] = or_null(rank.memory);
    item["gpu_memory"] = or_null(rank.gpu_memory);
    item["straggler"] = live ? Json(rank.straggler) : Json();
    for (const auto& [key, field] : kRealFields) {
      item[key] = rank.*field ? Json(rounded(*(rank.*field), 1000)) : Json();
    }
  }
  status["live"] = live.has_value();
  status["straggler"] = or_null(view.straggler);
  status["stall"] = or_null(view.stall);
  status["link_faults"] = Json::array();
  for (const auto& [hosts, faults] : view.link_faults) {
    status["link_faults"].push_back({{"hosts", Json::array({hosts.first, hosts.second})},
                                     {"reconnections", faults.reconnections},
                                     {"corrupt_records", faults.corrupt_records}});
  }
  return format_json(status);
}

std::string cost_text(const Incident& incident) {
  const std::string cost = duration_text(incident.cost) + (incident.ongoing ? " so far" : "");
  if (incident.kind == "straggler") return cat(cost, " over ", duration_text(incident.duration));
  return incident.lost < 0.05 ? cost
                              : cat(cost, " (", duration_text(incident.lost), " of lost work)");
}

// Returns the costliest, in the order of their times.
std::vector<Incident> main_incidents(const JobRecord& record, size_t most) {
  std::vector<Incident> incidents = record.incidents;
  std::ranges::stable_sort(incidents, std::greater(),
                           [](const Incident& each) { return std::pair(each.ongoing, each.cost); });
  incidents.resize(std::min(most, incidents.size()));
  std::ranges::sort(incidents, {}, &Incident::time);
  return incidents;
}

}  // namespace

std::optional<LiveView> parse_live_view(const std::string& json) try {
  const Json status = Json::parse(json);
  if (!status.value("live", false)) return std::nullopt;
  const auto read = []<typename T>(const Json& object, const char* key, std::optional<T>& field) {
    if (!object.at(key).is_null()) field = object[key].get<T>();
  };
  LiveView view{.stall = status.at("stall").is_null() ? "" : status["stall"].get<std::string>()};
  for (const Json& item : status.at("ranks")) {
    LiveView::Rank& rank = view.ranks.emplace_back();
    if (item.at("activity").is_string()) rank.activity = item["activity"];
    rank.straggler = item.at("straggler");
    read(item, "steps", rank.steps);
    read(item, "memory", rank.memory);
    read(item, "gpu_memory", rank.gpu_memory);
    for (const auto& [key, field] : kRealFields) read(item, key, rank.*field);
  }
  return view;
} catch (const Json::exception& error) {
  fail(ErrorKind::system, "the launcher's answer is not a job's status: ", error.what());
}

std::string rank_state(const JobRecord& record, const std::optional<LiveView>& live, size_t rank) {
  if (live) return live->ranks.at(rank).activity;
  const JobRecord::Rank& recorded = record.ranks.at(rank);
  return recorded.exit ? recorded.exit->text() : recorded.state;
}

std::string state_text(const JobRecord& record) {
  return cat(state_of(record), ", ", run_time(record),
             record.attempt > 1 ? cat(", attempt ", record.attempt) : "");
}

std::string goodput_text(const JobRecord& record) {
  if (!record.goodput) return "unknown";
  const Goodput& goodput = *record.goodput;
  std::vector<std::string> parts;
  for (const auto& [seconds, what] : {std::pair(goodput.starting, "starting"),
                                      {goodput.training, "training"},
                                      {goodput.lost, "lost"},
                                      {goodput.recovering, "recovering"},
                                      {goodput.stalled, "stalled"}}) {
    if (seconds >= 0.05) parts.push_back(cat(duration_text(seconds), ' ', what));
  }
  const std::string waited =
      goodput.waiting < 1 ? "" : cat(", after waiting ", duration_text(goodput.waiting));
  if (parts.empty()) return "none yet" + waited;
  return cat("about ", percent_text(goodput.training / goodput.total()),
             " (estimated: ", join(parts, ", "), ')', waited);
}

std::string incident_table(const JobRecord& record, size_t most) {
  if (record.incidents.empty()) return "";
  Rows rows{{"SINCE", "INCIDENT", "ESTIMATED COST", "CAUSE"}};
  for (const Incident& each : main_incidents(record, most)) {
    rows.push_back(
        {clock_text(each.time), one_line(each.kind), cost_text(each), one_line(each.cause, 300)});
  }
  const size_t more = record.incidents.size() + 1 - rows.size();
  return format_table(rows) + (more == 0 ? "" : cat("and ", more, " that cost less\n"));
}

std::vector<std::string> closing_lines(const JobRecord& record) {
  std::vector<std::string> lines{"goodput: " + goodput_text(record)};
  for (const Incident& each : main_incidents(record, kMaxClosingIncidents)) {
    lines.push_back(cat("  ", clock_text(each.time), ": a ", each.kind, " cost about ",
                        cost_text(each), ": ", one_line(each.cause, 300)));
  }
  if (record.incidents.size() > kMaxClosingIncidents)
    lines.push_back(cat("  hvdrun status ", record.id, " has the other incidents"));
  return lines;
}

std::string jobs_text(const std::vector<JobRecord>& records, bool as_json) {
  if (as_json) {
    Json items = Json::array();
    for (const JobRecord& record : records) items.push_back(summary_json(record));
    return format_json(items);
  }
  Rows rows{{"JOB", "NAME", "STATE", "RANKS", "STARTED", "TIME", "LAUNCHER", "COMMAND"}};
  for (const JobRecord& record : records) {
    rows.push_back({record.id, record.name.empty() ? "-" : one_line(record.name, 24),
                    state_of(record), cat(record.size), clock_text(record.started),
                    run_time(record), record.host, one_line(command_of(record), 40)});
  }
  return format_table(rows);
}

std::string status_text(const JobRecord& record, const std::optional<LiveView>& live,
                        bool as_json) {
  if (as_json) return status_json(record, live);
  Rows facts{
      {"Job", record.name.empty() ? record.id : cat(record.id, " (", one_line(record.name), ')')},
      {"State", cat(state_of(record), record.attempt > 1 ? cat(", attempt ", record.attempt) : "")},
      {"Command", one_line(command_of(record), 200)},
      {"Directory", record.workdir},
      {"Launcher",
       cat("process ", record.pid, " on ", record.host, record.detached ? ", detached" : "")},
      {"Started", cat(clock_text(record.started), ", for ", run_time(record))},
      {"Goodput", goodput_text(record)}};
  if (!record.report.empty()) facts.push_back({"Cause", one_line(record.report)});
  std::vector<std::string> parts{format_table(facts)};
  if (!record.ranks.empty()) parts.push_back(rank_table(record, live));
  if (live && !live->link_faults.empty()) parts.push_back(link_fault_table(*live));
  if (!record.incidents.empty()) parts.push_back(incident_table(record, record.incidents.size()));
  Rows history;
  for (const auto& [time, kind, text] : record.events) {
    history.push_back({clock_text(time), kind, one_line(text, 200)});
  }
  if (!history.empty()) parts.push_back(format_table(history));
  if (live && live->straggler) {
    parts.push_back(cat("Straggler: the others wait for rank ", *live->straggler, " on ",
                        record.ranks.at(*live->straggler).host, ".\n"));
  }
  if (live && !live->stall.empty()) parts.push_back(cat(trim(live->stall), '\n'));
  return join(parts, "\n");
}

}  // namespace hvd
