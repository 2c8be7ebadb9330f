// What the fuzz targets share. An input's first line names one of the target's forms, and the rest
// is what that form reads.
#pragma once

#include <map>
#include <string>

#include "common/error.h"

namespace hvd::fuzz {

// A form refuses its input by letting an Error out. Any other exception is a finding.
using Forms = std::map<std::string, void (*)(const std::string&)>;

// Each target defines this.
Forms forms();

// Why the input was refused, or "" if it was not.
std::string refusal_of(const std::string& input);

// Ends the process with a finding.
[[noreturn]] void found(const std::string& what);

template <typename... Parts>
void require(bool holds, const Parts&... what) {
  if (!holds) found(cat(what...));
}

// For a step that may not refuse, such as reading back what we wrote.
template <typename Step>
auto surely(const std::string& what, const Step& step) {
  try {
    return step();
  } catch (const Error& error) {
    found(cat(what, ": ", error.what()));
  }
}

// Writes a file in the scratch folder, and returns its path. That folder is the current and the
// home directory, and while a form runs, our code can open nothing outside it.
std::string scratch_file(const std::string& name, const std::string& bytes);

// Makes one exception to that, in place of the last.
void let_open(const std::string& path);

// As the kernel passes an argument or a variable.
inline std::string up_to_nul(const std::string& text) {
  return text.substr(0, text.find('\0'));
}

}  // namespace hvd::fuzz
