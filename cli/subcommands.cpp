#include "cli/subcommands.h"

#include <unistd.h>

#include <algorithm>

#include "cli/agent_commands.h"
#include "cli/job_commands.h"
#include "common/strings.h"
#include "launcher/output/console.h"

namespace hvd {
namespace {

std::string help_of(const Subcommand& subcommand) {
  std::vector<std::vector<std::string>> rows;
  rows.reserve(subcommand.flags.size() + 1);
  for (const auto& [names, value, help] : subcommand.flags) {
    rows.push_back({"", cat(join(names), ' ', value), help});
  }
  rows.push_back({"", "-h, --help", "Print this help"});
  return cat(subcommand.summary, "\n\nUsage:\n  hvdrun ", subcommand.usage(), "\n\nOptions:\n",
             format_table(rows));
}

}  // namespace

const std::vector<Subcommand>& all_subcommands() {
  static const std::vector<Subcommand> all{
      jobs_subcommand(), status_subcommand(), logs_subcommand(),
      stop_subcommand(), agent_subcommand(),  credentials_subcommand(),
  };
  return all;
}

const Subcommand* find_subcommand(const std::string& word) {
  const auto found = std::ranges::find(all_subcommands(), word, &Subcommand::name);
  return found == all_subcommands().end() ? nullptr : &*found;
}

Outcome run_subcommand(const Subcommand& subcommand, const std::vector<std::string>& words) {
  if (const auto arguments = parse_arguments(subcommand, words)) return subcommand.run(*arguments);
  console::write(STDOUT_FILENO, help_of(subcommand));
  return {};
}

}  // namespace hvd
