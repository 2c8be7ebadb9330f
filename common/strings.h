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

// The result keeps empty parts.
std::vector<std::string> split(std::string_view text, char separator);
// Returns the runs of characters between blanks and line ends.
std::vector<std::string> split_words(std::string_view text);
// Returns the parts between commas, trimmed, without the empty ones.
std::vector<std::string> split_list(std::string_view text);

bool contains(std::string_view text, std::string_view part);
bool all_digits(std::string_view text);
// Both parsers take the whole text or nothing.
std::optional<int64_t> parse_integer(std::string_view text);
std::optional<double> parse_real(std::string_view text);

// Splits as a POSIX shell would, but expands nothing. An open quote throws.
std::vector<std::string> shell_split(std::string_view text);
std::string shell_quote(std::string_view word);
std::string shell_join(const std::vector<std::string>& words);

// Fits a user's text to a one-line message: in quotes, escaped, and cut if it is long.
std::string in_quotes(std::string_view text);
// Returns "1 rank", "2 ranks".
std::string counted(int64_t count, std::string_view noun);
// Returns "a, b, c and 7 more".
std::string some_of(const std::vector<std::string>& items);
// Returns the last few lines of what a program wrote, as one line.
std::string last_lines(const std::string& text);
// Returns "; did you mean X?" if a candidate is a likely correction of `word`, else nothing.
std::string suggestion(std::string_view word, const std::vector<std::string>& candidates);
// Lays the rows out in aligned columns.
std::string format_table(const std::vector<std::vector<std::string>>& rows);

}  // namespace hvd
