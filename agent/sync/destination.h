// A host's copy of the working directory. All calls may block, and they throw after a failure.
//
// A file is replaced only if the ledger, .hvdrun-sync/ledger, says that --sync has put that very
// content at that path. Nothing is deleted, and no symbolic link below the directory is written
// through. tar unpacks into a new directory, from which each file is renamed into its place. So
// nobody sees half a file, and hosts that share the directory with each other can all copy at once.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "proto/control.pb.h"

namespace hvd {

class SyncDestination {
 public:
  SyncDestination(std::filesystem::path root, pb::SyncManifest manifest, bool keeps_changes);

  // Returns the manifest's files that are missing or out of date. If one cannot be written, the
  // report says so, and nothing has been changed.
  std::vector<uint32_t> compare(pb::Prepared& report);
  // Reads a tar archive of those files from the descriptor.
  void unpack(int archive);
  void install(pb::Prepared& report);
  // Removes what is left of unpack(). It does not throw.
  void clean_up();

 private:
  using File = pb::SyncManifest::File;
  enum class State { same, missing, outdated, foreign };

  State state_of(const std::string& path, const std::string& digest);
  void restrict_copy(const File& file) const;
  void report_conflicts(pb::Prepared& report);
  void make_directory(const std::filesystem::path& path) const;
  void read_ledger();
  void add_to_ledger(const std::string& lines) const;
  void install_file(const std::string& path, const std::string& digest);

  std::filesystem::path root_;
  std::filesystem::path own_;      // The directory with the ledger.
  std::filesystem::path staging_;  // It is empty until it exists.
  pb::SyncManifest manifest_;
  std::map<std::string, mode_t> modes_;  // Of the directories.
  bool keeps_changes_;
  std::vector<uint32_t> wanted_;
  std::set<std::string> ledger_;
  std::set<std::string> conflicts_;
};

}  // namespace hvd
