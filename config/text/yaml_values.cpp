#include "config/text/yaml_values.h"

#include "common/strings.h"

namespace hvd {

using Kind = Yaml::Kind;

void read_keys(const Yaml& node, const Keys& keys, const std::string& hint,
               const std::function<bool(const std::string&, const std::string&)>& excuse) {
  std::vector<std::string> names;
  for (const auto& [name, read] : keys) names.push_back(name);
  node.expect(Kind::map, cat("a mapping with any of ", join(names)));
  for (const auto& [key, value] : node.entries) {
    const auto found = keys.find(key->text);
    if (found != keys.end()) {
      if (value->kind != Kind::null) found->second(*value);
      continue;
    }
    const std::string text = cat(key->location, ": unknown key ", in_quotes(key->text));
    const std::string guess = suggestion(key->text, names);
    if (excuse && excuse(key->text, cat(text, " is ignored", guess))) continue;
    reject(text, guess.empty() ? hint : guess, " (the keys here are ", join(names), ')');
  }
}

void check_version(const Yaml& root, const std::string& what) {
  const Yaml* version = root.find("version");
  if (version == nullptr || text_of(*version, "1") == "1") return;
  reject(version->location, ": this hvdrun reads ", what, " of version 1, not ",
         in_quotes(version->text));
}

std::string text_of(const Yaml& node, const std::string& wanted) {
  return node.expect(Kind::scalar, wanted).text;
}

bool boolean_of(const Yaml& node) {
  const std::string word = lower_case(text_of(node, "true or false"));
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  reject(node.location, ": expected true or false, not ", in_quotes(node.text));
}

int count_of(const Yaml& node, int min, int max) {
  return node.read("a whole number",
                   [&](const std::string& text) { return parse_count(text, min, max); });
}

std::vector<std::string> list_of(const Yaml& node,
                                 std::vector<std::string> (*cut)(std::string_view)) {
  if (node.kind != Kind::list) return node.read("text or a list (quote text that has ': ')", cut);
  std::vector<std::string> items;
  items.reserve(node.items.size());
  for (const auto& item : node.items) items.push_back(text_of(*item, "text (put it in quotes)"));
  return items;
}

std::vector<std::string> gpus_of(const Yaml& node) {
  node.expect(Kind::list, "a list of GPU numbers or UUIDs, such as [0, 1]");
  for (const auto& item : node.items) item->read("a GPU's number or UUID", check_gpu_name);
  return list_of(node, split_list);
}

}  // namespace hvd
