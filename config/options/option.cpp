#include "config/options/option.h"

#include "config/options/value_types.h"

namespace hvd {

using Kind = Yaml::Kind;

OptionValue OptionValue::then(std::function<void()> effect) const {
  OptionValue result = *this;
  result.set = [first = set, effect = std::move(effect)](const OptionInput& input) {
    first(input);
    effect();
  };
  return result;
}

std::vector<std::string> Option::all_flags() const {
  std::vector<std::string> all = flags;
  all.insert(all.end(), traits.negations.begin(), traits.negations.end());
  return all;
}

void Option::set(const std::string& name, const std::string& text, Source source,
                 bool repeated) const {
  value.set({.node = {Yaml::Kind::scalar, name, text}, .source = source, .repeated = repeated});
}

std::string text_of(const Yaml& node, const std::string& expected) {
  return node.expect(Kind::scalar, expected).text;
}

bool boolean_of(const Yaml& node) {
  const std::string word = lower_case(text_of(node, "true or false"));
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  reject(node.location, ": expected true or false, not ", in_quotes(node.text));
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

OptionValue text_value(std::string& field, const char* placeholder) {
  return field_value(field, placeholder, "text",
                     [](const OptionInput& input) { return text_of(input.node); });
}

OptionValue path_value(std::string& field, const char* placeholder,
                       std::string (*resolve)(const std::string&, const std::string&)) {
  return field_value(field, placeholder, "text", [=](const OptionInput& input) {
    return input.node.read("a path", [&](const auto& text) { return resolve(text, input.folder); });
  });
}

OptionValue notice_value(std::vector<std::string>& notices, const char* placeholder,
                         std::string notice) {
  return action_value(placeholder, [&notices, notice = std::move(notice),
                                    quotes = *placeholder != 0](const std::string& text) {
    notices.push_back(quotes ? cat(notice, ' ', text) : notice);
  });
}

OptionValue version_value() {
  return {"", "version", [](const OptionInput&) {}, [] { return "1"; }, true};
}

OptionValue action_value(const char* placeholder, std::function<void(const std::string&)> use,
                         const char* type) {
  return {placeholder, type,
          [use = std::move(use)](const OptionInput& input) { input.node.read("text", use); }};
}

}  // namespace hvd
