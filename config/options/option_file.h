// Reading and writing the keys of a table of options as a YAML mapping.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "config/options/option.h"

namespace hvd {

// Returns the file's mapping if its `version` is 1 or absent. The errors call such files by
// `plural_name`, and show the `example` of a key.
Yaml::Ptr read_versioned_file(const std::string& path, const std::string& plural_name,
                              const std::string& example);

// Returns the absolute folder that a file's relative paths start from.
std::string folder_of(const std::string& path);

struct UnknownKeys {
  std::string hint;  // The error ends with this if no known key is like the unknown one.
  // An unknown key is an error unless this returns true. It gets the key and a notice for the user.
  std::function<bool(const std::string&, const std::string&)> ignore;
};

// Sets the option of each key that has a value in the mapping `input.node`.
void read_keys(const Options& options, const OptionInput& input, const UnknownKeys& unknown = {});

// Returns "key: value" for each key or section that differs from `defaults`, which is the same
// table bound to fields that nothing has set.
std::vector<std::string> format_keys(const Options& options, const Options& defaults);

}  // namespace hvd
