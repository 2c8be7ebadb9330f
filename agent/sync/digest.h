// What both ends of --sync know of a file.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace hvd {

// The names of all that --sync makes for itself start with this. None of them is copied.
inline constexpr std::string_view kSyncPrefix = ".hvdrun-sync";

std::string sha256(std::string_view bytes);

// Two regular files have the same digest if their bytes and their owner's right to execute them are
// the same, and two symbolic links if their targets are. Anything else has an empty one. Returns
// nothing if the path does not exist, and throws if it cannot be read.
std::optional<std::string> digest_of(const std::filesystem::path& path);

// Returns the first of the path's parents below `root` that exists and is no directory. A symbolic
// link to a directory is none.
std::optional<std::string> obstacle_to(const std::filesystem::path& root,
                                       const std::filesystem::path& path);

}  // namespace hvd
