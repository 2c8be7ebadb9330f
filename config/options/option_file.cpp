#include "config/options/option_file.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "config/options/value_types.h"
#include "config/text/text_file.h"

namespace hvd {
namespace {

// Returns the keys and sections that lie directly under `prefix`, in order.
std::vector<std::string> names_under(const Options& options, const std::string& prefix) {
  std::set<std::string> names;
  for (const Option& option : options) {
    if (option.key.empty() || !option.key.starts_with(prefix)) continue;
    names.insert(split(option.key.substr(prefix.size()), '.')[0]);
  }
  return {names.begin(), names.end()};
}

struct KeyReader {
  const Options& options;
  const OptionInput& file;
  const UnknownKeys& unknown;
  std::map<std::string, std::string> key_of_group;  // The key given for each exclusive group.

  void read_section(const Yaml& node, const std::string& prefix) {
    const std::vector<std::string> names = names_under(options, prefix);
    node.expect(Yaml::Kind::map, cat("a mapping with any of ", join(names)));
    for (const auto& [key, value] : node.entries) {
      if (std::ranges::count(names, key->text) == 0) {
        report_unknown(*key, names);
      } else if (value->kind != Yaml::Kind::null) {
        read_entry(*key, *value, prefix + key->text);
      }
    }
  }

  void read_entry(const Yaml& key, const Yaml& value, const std::string& path) {
    const auto option = std::ranges::find(options, path, &Option::key);
    if (option == options.end()) return read_section(value, path + '.');
    if (const std::string& group = option->traits.exclusive_group; !group.empty()) {
      const auto [first, is_first] = key_of_group.emplace(group, key.text);
      if (!is_first) {
        reject(key.location, ": give either '", first->second, "' or '", key.text, "', not both");
      }
    }
    option->value.set({value, file.source, file.folder});
  }

  void report_unknown(const Yaml& key, const std::vector<std::string>& names) const {
    const std::string text = cat(key.location, ": unknown key ", in_quotes(key.text));
    const std::string guess = suggestion(key.text, names);
    if (unknown.ignore && unknown.ignore(key.text, cat(text, " is ignored", guess))) return;
    reject(text, guess.empty() ? unknown.hint : guess, " (the keys here are ", join(names), ')');
  }
};

}  // namespace

Yaml::Ptr read_versioned_file(const std::string& path, const std::string& plural_name,
                              const std::string& example) {
  Yaml::Ptr root = parse_yaml(read_text_file(path), path);
  root->expect(Yaml::Kind::map, cat("a mapping of keys, such as '", example, "'"));
  // The version is checked first, because another version may have other keys.
  const Yaml* version = root->find("version");
  if (version == nullptr || text_of(*version, "1") == "1") return root;
  reject(version->location, ": this hvdrun reads ", plural_name, " of version 1, not ",
         in_quotes(version->text));
}

std::string folder_of(const std::string& path) {
  return std::filesystem::path(resolve_path(path)).parent_path();
}

void read_keys(const Options& options, const OptionInput& input, const UnknownKeys& unknown) {
  KeyReader{options, input, unknown}.read_section(input.node, "");
}

std::vector<std::string> format_keys(const Options& options, const Options& defaults) {
  std::vector<std::string> entries;
  std::map<std::string, size_t> entry_of;  // By top-level key.
  for (size_t i = 0; i < options.size(); ++i) {
    const OptionValue& value = options[i].value;
    const std::string text = value.format && !options[i].key.empty() ? value.format() : "";
    if (text.empty() || (!value.formats_default && text == defaults[i].value.format())) continue;
    const std::vector<std::string> path = split(options[i].key, '.');
    const auto [entry, is_new] = entry_of.emplace(path[0], entries.size());
    if (is_new) entries.push_back(path[0] + ':');
    if (path.size() > 1) entries[entry->second] += cat("\n  ", path[1], ':');
    entries[entry->second] += cat(text.starts_with('\n') ? "" : " ", text);
  }
  return entries;
}

}  // namespace hvd
