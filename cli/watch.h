#pragma once

#include "launcher/history/store.h"

namespace hvd {

// Shows the job anew every two seconds, until it ends. JSON has a line for each time.
void watch_job(StoredJob job, bool as_json);

}  // namespace hvd
