// YAML as a tree of text that remembers where each part came from. Nothing is typed by its looks,
// so a host called `no` and a value `0123` stay what they are.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "config/text/values.h"

namespace hvd {

inline constexpr int kMaxYamlDepth = 32;
// These two limits count every alias as a copy of what it stands for.
inline constexpr size_t kMaxYamlNodes = 1'000'000;
inline constexpr size_t kMaxYamlBytes = size_t{64} << 20;

struct Yaml {
  enum class Kind { null, scalar, list, map };
  using Ptr = std::shared_ptr<const Yaml>;

  Kind kind = Kind::null;
  std::string location;  // "job.yaml:3:5"
  std::string text;
  std::vector<Ptr> items;
  std::vector<std::pair<Ptr, Ptr>> entries;  // The keys are distinct scalars.

  // Returns null if the map lacks the key, or has no value for it.
  [[nodiscard]] const Yaml* find(const std::string& key) const;
  // Throws unless this node is of that kind. `wanted` completes "expected ...".
  const Yaml& expect(Kind kind, const std::string& wanted) const;

  // Applies `parse` to a scalar's text, and puts the location into its errors.
  template <typename Parse>
  auto read(const std::string& wanted, const Parse& parse) const {
    expect(Kind::scalar, wanted);
    return prefix_errors(location, [&] { return parse(text); });
  }
};

// `source` names the text in messages.
Yaml::Ptr parse_yaml(const std::string& text, const std::string& source);

// Returns a scalar in double quotes, which no reader takes for a number or a boolean.
std::string yaml_quote(const std::string& text);

}  // namespace hvd
