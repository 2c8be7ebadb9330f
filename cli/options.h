// Every option of the command line, as one table that parsing, --help and completion all read.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "config/job/invocation.h"

namespace hvd {

struct Option {
  using Apply = std::function<void(Invocation&, const std::string& value)>;

  std::vector<std::string> names;  // Its spellings. The last has two dashes.
  std::string value;               // "N", "FILE"; "LO HI" is two words; empty for a flag.
  std::string help;
  Apply apply;
  std::string excludes;  // Options that share this text cannot be given together.
  std::string group;     // Its heading in --help. Empty hides it.
  // Horovod's options keep their abbreviations, whatever options we add.
  bool from_horovod = false;
  int pass = 2;  // Options apply in order of this, so that flags override files.
};

inline constexpr const char* kElasticGroup = "Elastic jobs (either of the first two makes one)";

const std::vector<Option>& all_options();

}  // namespace hvd
