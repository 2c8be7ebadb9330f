// Holds the hosts' software against the file that the job names in software.expect.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/job_spec.h"
#include "config/requirements/requirements.h"
#include "launcher/hosts/cluster.h"

namespace hvd {

// None if the job expects nothing.
std::optional<Requirements> read_expectations(const JobSpec& spec);

Installed installed_on(const pb::Prepared& report);

// Throws a Refusal, with a table of the differences, if a host has any.
void enforce_expectations(const Requirements& requirements, const JobSpec& spec,
                          const Cluster& cluster);

}  // namespace hvd
