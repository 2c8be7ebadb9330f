// The directory of a cluster's authority, and of the credentials that it has issued.
#pragma once

#include <string>
#include <vector>

namespace hvd {

struct CredentialsRequest {
  std::string directory;
  std::vector<std::string> hosts;
  std::vector<std::string> aliases;  // Other names of the only host.
  std::vector<std::string> users;
  int days = 730;
  bool renew = false;  // Otherwise a file that exists stays as it is.
};

bool has_authority(const std::string& directory);

// Makes the authority unless there is one, and then what the request names. Returns a table of
// everything in the directory.
std::string issue_credentials(const CredentialsRequest& request);

}  // namespace hvd
