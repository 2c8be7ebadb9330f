// Runs a fuzz target on a folder of seeds, without libFuzzer. Each form needs a seed and each seed
// must be accepted, or a changed format would leave the fuzzer with nothing to start from.
#include <cstdio>
#include <filesystem>
#include <vector>

#include "common/io.h"
#include "tests/fuzz/harness.h"

int main(int argc, char** argv) try {
  namespace fs = std::filesystem;
  if (argc != 2) hvd::fail(hvd::ErrorKind::invalid_argument, "give one folder of seeds");
  hvd::fuzz::Forms unseeded = hvd::fuzz::forms();
  std::vector<std::string> problems;
  for (const auto& seed : fs::directory_iterator(fs::absolute(argv[1]))) {
    const std::string input = hvd::text_if_readable(seed.path());
    unseeded.erase(input.substr(0, input.find('\n')));
    const std::string refusal = hvd::fuzz::refusal_of(input);
    if (!refusal.empty()) problems.push_back(hvd::cat(seed.path().native(), ": ", refusal));
  }
  for (const auto& form : unseeded) problems.push_back("no seed has the form " + form.first);
  for (const std::string& problem : problems) std::fprintf(stderr, "%s\n", problem.c_str());
  return problems.empty() ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
