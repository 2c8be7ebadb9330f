// Where jobs' records and output are kept: a folder for each job, which only its launcher writes.
// Nothing is locked, so several machines can share the directory.
#pragma once

#include <string>
#include <vector>

#include "launcher/history/record.h"

namespace hvd {

struct StoredJob {
  std::string folder;
  JobRecord record;  // Its ranks may be skipped.
};

std::string new_job_id();
// The directories of jobs' folders. A launcher takes the first that it can write to.
std::vector<std::string> store_directories();
// Makes the job's folder there, for this user alone, and returns its path.
std::string make_job_folder(const std::string& directory, const std::string& id);

std::string record_path(const std::string& folder);
// The output is in numbered pieces, of which the first and the last two are kept.
std::string output_path(const std::string& folder, int piece);
// In order.
std::vector<int> output_pieces(const std::string& folder);

// A job whose launcher has died without a word gets the state "lost".
JobRecord load_record(const std::string& folder, Ranks ranks);
bool is_active(const JobRecord& record);
// Oldest first. A record that cannot be read is named in `problems`.
std::vector<StoredJob> list_jobs(std::vector<std::string>& problems);
// By its id, its name, or the start of its id. Of the jobs that share a name it is the active one,
// else the newest. Empty `wanted` is a name that all share.
StoredJob find_job(const std::string& wanted);

// Removes the oldest finished jobs that are over the limits. Unless `thorough`, it looks closely
// only when there are clearly too many, so that most launches pay for one listing.
void prune_store(const std::string& directory, bool thorough);

}  // namespace hvd
