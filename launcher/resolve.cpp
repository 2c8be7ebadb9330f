#include "launcher/resolve.h"

#include "config/values.h"
#include "launcher/placement.h"

namespace hvd {

void resolve_job(JobSpec& spec, const Environment& /*environment*/) {
  if (spec.hosts.empty()) spec.hosts = {{.name = "localhost", .slots = spec.np}};
  if (spec.connect.via == Via::unset) spec.connect.via = Via::ssh;
  if (spec.workdir.empty()) spec.workdir = resolve_path(".");
  settle_hosts(spec);
}

}  // namespace hvd
