// Writing JSON. Each function gives the text of one value.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/text.h"

namespace hvd::json {

using Fields = std::vector<std::pair<std::string, std::string>>;

// Bytes that are not UTF-8 become U+FFFD, and so does NUL, which parse_record would refuse.
std::string text(const std::string& value);
std::string text_or_null(const std::string& value);
std::string texts(std::vector<std::string> values);

template <typename Number>
std::string number_or_null(const std::optional<Number>& value) {
  return value ? cat(*value) : "null";
}

// On one line.
std::string object(const Fields& fields);
// With a line for each part.
std::string tall_object(const Fields& fields);
std::string tall_list(const std::vector<std::string>& items);

}  // namespace hvd::json
