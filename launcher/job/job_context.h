// The parts of a job that outlast an attempt.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "config/job_spec.h"
#include "launcher/history/job_recorder.h"
#include "launcher/hosts/host_pool.h"
#include "launcher/hosts/version_check.h"
#include "launcher/job/worker_output.h"
#include "launcher/output/input.h"

namespace hvd {

struct BurnInRecord;
class JobMonitor;

// The hosts that --drop-stragglers has dropped, by the rank that was slow. The last rank is -1.
using DroppedHosts = std::map<int, std::string>;

struct JobContext {
  EventLoop& loop;
  const JobSpec& spec;
  JobRecorder& recorder;
  JobMonitor& monitor;
  DroppedHosts& dropped_hosts;
  Input& input;
  WorkerOutput& output;
  HostPool& idle_agents;  // Those of the last attempt, and then those for the next.
  SnapshotRoster& snapshots;
  VersionCheck& versions;
  BurnInRecord& burn_in;
  NodeServer* nodes = nullptr;  // Set if each node has its own hvdrun.
  int restart_count = 0;        // The earlier attempts that have failed. A new size is no failure.
  int expected_slots = 0;       // The size that the last attempt was ended to grow to.
  std::string function_directory;  // Set if the workers serve horovod.run: run_function.h.
  HostPool::Resumption resumption;
  // This runs just before the first workers of an attempt start.
  std::function<void(const Placement&)> on_start;
};

}  // namespace hvd
