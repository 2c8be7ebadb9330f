// The JSON of records and of --json. The library is slow to compile, so no header includes this.
#pragma once

#include <nlohmann/json.hpp>

#include "launcher/history/record.h"

namespace hvd {

using Json = nlohmann::ordered_json;

// Returns whole lines, in which bytes that are not UTF-8 have become U+FFFD.
inline std::string format_json(const Json& value) {
  return value.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

inline Json or_null(const std::string& text) {
  return text.empty() ? Json() : Json(text);
}

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

// The summary is the record without its ranks, events and incidents.
Json summary_json(const JobRecord& record);
Json record_json(const JobRecord& record);

}  // namespace hvd
