// What the page asks about jobs. Nothing here changes one.
//   /api/jobs              `jobs --json`, and the records that cannot be read
//   /api/jobs/JOB          `status --json`, from the launcher's latest samples
//   /api/jobs/JOB/series   ui/series_summary.h; takes from, to and rank
//   /api/jobs/JOB/logs     up to `lines` lines of output: the first after `since`, else the last;
//                          also takes grep, rank and merge
#pragma once

#include "http/server.h"

namespace hvd {

HttpResponse answer_about_jobs(const HttpRequest& request);

}  // namespace hvd
