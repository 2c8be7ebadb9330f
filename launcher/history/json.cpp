#include "launcher/history/json.h"

#include <algorithm>
#include <bit>

#include "common/strings.h"

namespace hvd::json {
namespace {

// Of the character that `bytes` start with, or 0 if they are not UTF-8.
size_t character_length(std::string_view bytes) {
  const auto first = static_cast<unsigned char>(bytes[0]);
  const auto length = static_cast<size_t>(std::countl_one(first));
  if (length == 0) return 1;
  if (length == 1 || length > 4 || length > bytes.size()) return 0;
  uint32_t code = first & (0x7fU >> length);
  for (const unsigned char next : bytes.substr(1, length - 1)) {
    if (next >> 6 != 2) return 0;
    code = code << 6 | (next & 0x3fU);
  }
  constexpr uint32_t kMin[] = {0, 0, 0x80, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xd800 && code < 0xe000;
  return code < kMin[length] || code > 0x10ffff || is_surrogate ? 0 : length;
}

std::vector<std::string> members(const Fields& fields) {
  std::vector<std::string> parts;
  for (const auto& [key, value] : fields) parts.push_back(cat('"', key, "\": ", value));
  return parts;
}

std::string tall(char open, const std::vector<std::string>& parts, char close) {
  if (parts.empty()) return {open, close};
  return cat(open, "\n  ", join(split(join(parts, ",\n"), '\n'), "\n  "), '\n', close);
}

}  // namespace

std::string text(const std::string& value) {
  std::string valid;
  for (std::string_view rest = value; !rest.empty();) {
    const size_t length = character_length(rest);
    valid += length == 0 || rest[0] == 0 ? "\uFFFD" : rest.substr(0, length);
    rest.remove_prefix(std::max<size_t>(length, 1));
  }
  return json_string(valid);
}

std::string text_or_null(const std::string& value) {
  return value.empty() ? "null" : text(value);
}

std::string texts(std::vector<std::string> values) {
  std::ranges::transform(values, values.begin(), text);
  return cat('[', join(values), ']');
}

std::string object(const Fields& fields) {
  return cat('{', join(members(fields)), '}');
}

std::string tall_object(const Fields& fields) {
  return tall('{', members(fields), '}');
}

std::string tall_list(const std::vector<std::string>& items) {
  return tall('[', items, ']');
}

}  // namespace hvd::json
