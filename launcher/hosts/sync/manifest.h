// Which files --sync copies. git decides that, whether or not the directory is in a repository.
#pragma once

#include <string>
#include <vector>

#include "common/process.h"
#include "proto/control.pb.h"

namespace hvd {

// Throws if the directory is missing, or is one that nobody would mean to copy.
void check_sync_source(const std::string& directory, const Environment& environment);

// Reads every file, and so may block for long. It throws after a failure. Any job on a host could
// read what is copied there, so hvdrun's own keys are left out, and named in `credentials`.
pb::SyncManifest make_manifest(const std::string& directory, const Environment& environment,
                               std::vector<std::string>& credentials);

}  // namespace hvd
