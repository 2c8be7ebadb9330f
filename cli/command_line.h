// Turns the words of a job's command line into what they ask for.
#pragma once

#include <string>
#include <vector>

#include "config/job/invocation.h"

namespace hvd {

// `words` leaves out the program's name. The files that they name are read.
// With `takes_pet_variables`, torchrun's PET_* stand in for flags on a line that names no ranks or
// hosts.
Invocation parse_command_line(std::vector<std::string> words, bool takes_pet_variables = false);

}  // namespace hvd
