// Holds the hosts' software against the file that the job names in software.expect.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/job_spec.h"
#include "config/requirements/requirements.h"
#include "launcher/hosts/host_pool.h"

namespace hvd {

// None if the job expects nothing.
std::optional<Requirements> read_required_packages(const JobSpec& spec);

Installed installed_on(const pb::Prepared& report);

// Throws a LaunchError, with a table of the differences, if a host has any.
void enforce_requirements(const Requirements& requirements, const JobSpec& spec,
                          const HostPool& pool);

}  // namespace hvd
