// Reading and writing the text that people type.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hvd {

std::string_view trim(std::string_view text);
std::string lower_case(std::string_view text);

// Keeps empty parts.
std::vector<std::string> split(std::string_view text, char separator);
// The runs of characters between blanks and line ends.
std::vector<std::string> split_words(std::string_view text);
// The parts between commas, trimmed, without the empty ones.
std::vector<std::string> split_list(std::string_view text);

bool contains(std::string_view text, std::string_view part);
bool all_digits(std::string_view text);
// Both take the whole text or nothing.
std::optional<int64_t> parse_integer(std::string_view text);
std::optional<double> parse_real(std::string_view text);

// Splits as a POSIX shell would, but expands nothing. An open quote throws.
std::vector<std::string> shell_split(std::string_view text);
std::string shell_quote(std::string_view word);
std::string shell_join(const std::vector<std::string>& words);

// A user's text made fit for a one-line message: in quotes, escaped, and cut if it is long.
std::string in_quotes(std::string_view text);
// In double quotes, as JSON and YAML read it.
std::string json_string(const std::string& text);
// "1 rank", "2 ranks".
std::string counted(int64_t count, std::string_view noun);
// "a, b, c and 7 more".
std::string some_of(const std::vector<std::string>& items);
// The last few lines of what a program wrote, as one.
std::string last_lines(const std::string& text);
// "; did you mean X?" if a candidate is a likely correction of `word`, else nothing.
std::string suggestion(std::string_view word, const std::vector<std::string>& candidates);
// Rows as aligned columns.
std::string format_table(const std::vector<std::vector<std::string>>& rows);

}  // namespace hvd
