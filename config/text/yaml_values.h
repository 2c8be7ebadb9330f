// Reading typed values out of a YAML tree, with errors that give the place.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "config/text/yaml.h"

namespace hvd {

using Keys = std::map<std::string, std::function<void(const Yaml&)>>;

// Hands each value that is not null to its key's reader. An unknown key is an error, with `hint`
// where there is no likelier one, unless `excuse` takes the key and a notice and returns true.
void read_keys(const Yaml& node, const Keys& keys, const std::string& hint = "",
               const std::function<bool(const std::string&, const std::string&)>& excuse = {});

// Call it first, because another version may have other keys. `what` is a plural.
void check_version(const Yaml& root, const std::string& what);

std::string text_of(const Yaml& node, const std::string& wanted = "text");
bool boolean_of(const Yaml& node);
int count_of(const Yaml& node, int min, int max);
// A list of scalars, or one scalar that `cut` makes into such a list.
std::vector<std::string> list_of(const Yaml& node,
                                 std::vector<std::string> (*cut)(std::string_view));
// `gpus: 4` could mean four of them or the fifth, so it has to be a list.
std::vector<std::string> gpus_of(const Yaml& node);

}  // namespace hvd
