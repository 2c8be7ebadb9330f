// Compares the hosts' software with the file that the job names in software.expect.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/job_spec.h"
#include "config/requirements/requirements.h"
#include "launcher/hosts/host_pool.h"

namespace hvd {

Installed installed_on(const pb::Prepared& report);

class RequirementCheck {
 public:
  // Reads the job's file. If the job names none, every host passes.
  explicit RequirementCheck(const JobSpec& spec);

  // Whether the agents have to list their packages.
  [[nodiscard]] bool wanted() const { return !path_.empty(); }
  [[nodiscard]] std::vector<Difference> differences(const pb::Prepared& report) const;
  // One host's differences, in one line.
  [[nodiscard]] std::optional<HostError> error(const pb::Prepared& report) const;
  // Throws a LaunchError with a table of all hosts' differences, if there are any.
  void enforce(const HostPool& pool) const;

 private:
  std::string path_;
  Requirements requirements_;
};

}  // namespace hvd
