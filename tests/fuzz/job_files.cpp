// Job files, Horovod's configuration files, agents' files, job records, and their durations.
#include "common/strings.h"
#include "config/agent/agent_file.h"
#include "config/job/job_file.h"
#include "config/text/values.h"
#include "launcher/history/record.h"
#include "tests/fuzz/hosts.h"
#include "tests/fuzz/jobs.h"

namespace hvd::fuzz {
namespace {

void job(const std::string& bytes) {
  static const std::string hosts = scratch_file("hosts", "a slots=2\nb\n");
  Invocation invocation;
  const JobSpec& spec = invocation.spec;
  read_job_file(scratch_file("job.yaml", bytes), invocation);
  require_round_trip(spec);
}

void config(const std::string& bytes) {
  Invocation invocation;
  const JobSpec& spec = invocation.spec;
  read_config_file(scratch_file("config.yaml", bytes), invocation);
  require(spec.command.empty() && spec.hosts.empty(), "a configuration file has set a job's key");
  require_round_trip(spec);
}

void agent(const std::string& bytes) {
  const AgentSpec spec = read_agent_file(scratch_file("agent.yaml", bytes));
  require(!spec.users || !spec.users->empty(), "the list of users is empty");
  for (const std::string& user : spec.users.value_or(std::vector<std::string>())) {
    require(is_harmless(user), "a bad user: ", user);
  }
  require(spec.slots.value_or(1) >= 1 && spec.drain_timeout.value_or(0) >= 0, "a bad number");
}

void record(const std::string& text) {
  const JobRecord read = parse_record(text, "record");
  require(surely("skipping", [&] { return parse_record(text, "", Ranks::skip); }).size == read.size,
          "the job has another size when its ranks are skipped");
  const std::string once = format_record(read);
  require(format_record(surely(once, [&] { return parse_record(once, "record"); })) == once,
          "this record changes when it is read and written:\n", once);
}

// A worker's last words can be any bytes, and must not make its job's record unreadable.
void report(const std::string& bytes) {
  const std::string once = format_record({.command = {up_to_nul(bytes)}, .report = bytes});
  require(format_record(surely(once, [&] { return parse_record(once, "record"); })) == once,
          "this record changes when it is read and written:\n", once);
}

void duration(const std::string& text) {
  const double seconds = parse_duration(text);
  require(seconds >= 0 && seconds <= 366 * 24 * 3600, text, " is ", seconds, " s");
  require(surely(text, [&] { return parse_duration(cat(seconds)); }) == seconds, text,
          " changes when it is written and read");
}

}  // namespace

Forms forms() {
  return {{"job", job},       {"config", config}, {"agent", agent},
          {"record", record}, {"report", report}, {"duration", duration}};
}

}  // namespace hvd::fuzz
