// How the views write times, sizes and users' text.
#pragma once

#include <optional>
#include <string>

namespace hvd {

// Returns the local date and time of seconds since 1970.
std::string clock_text(double time);
// Returns "0.4s", "12s", "3m5s", "2h10m" or "6d1h".
std::string duration_text(double seconds);
// These three return "-" for what is unknown.
std::string number_text(std::optional<double> value);
std::string percent_text(std::optional<double> share);
std::string bytes_text(std::optional<double> bytes);
// Joins the lines, blanks out what a terminal would obey, and cuts the rest to about `max_bytes`.
std::string one_line(const std::string& text, size_t max_bytes = std::string::npos);

}  // namespace hvd
