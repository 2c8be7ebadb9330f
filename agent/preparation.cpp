#include "agent/preparation.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "agent/command.h"
#include "agent/container.h"
#include "agent/gpus.h"
#include "agent/inventory.h"
#include "agent/probe.h"
#include "agent/problems.h"
#include "agent/software.h"
#include "common/error.h"
#include "common/strings.h"
#include "proto/python_state.h"
#include "proto/variables.h"

namespace hvd {
namespace {

std::string choose_directory(const pb::Prepare& request, pb::Prepared& report) {
  const std::string& wanted = request.directory();
  if (::access((wanted + "/.").c_str(), X_OK) == 0) return wanted;
  const std::string text = cat("cannot enter the directory ", wanted, ": ", errno_text(errno));
  std::error_code unknown;
  std::string fallback = std::filesystem::current_path(unknown);
  if (request.directory_required()) {
    add_problem(report, Severity::cannot_start, text,
                "create it there, or name another working directory");
  } else {
    add_problem(report, Severity::warning, text, cat("workers start in ", fallback, " instead"));
  }
  return fallback;
}

// A worker would mistake the rank that an outer launcher gave hvdrun for its own. Without these
// variables, the runtime also knows that any which it finds come from a launcher inside the worker.
void erase_outer_launchers(Environment& environment) {
  if (environment.contains("RANK") && environment.contains("WORLD_SIZE")) {
    for (const char* name :
         {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE",
          "NODE_RANK", "ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}) {
      environment.erase(name);
    }
  }
  if (environment.contains("HVDRUN_AGENT")) environment.erase("HOROVOD_ELASTIC");
  for (const char* name :
       {"PMI_FD", "PMI_PORT", "PMI_RANK", "PMI_SIZE", "PMIX_NAMESPACE", "PMIX_RANK",
        "SLURM_STEP_NUM_TASKS", "HVDRUN_INNERMOST", "HVDRUN_PLACE", python_state::kStartupVariable,
        python_state::kRankProcessVariable, python_state::kImportLogVariable}) {
    environment.erase(name);
  }
  std::erase_if(environment, [](const auto& variable) {
    return variable.first.starts_with("TORCHELASTIC_") ||
           variable.first.starts_with("OMPI_COMM_WORLD_");
  });
}

Environment inherit(const pb::Prepare& request) {
  Environment environment = current_environment();
  if (is_in_container()) return add_to_container(environment, with_variables(request.inherited()));
  for (const pb::Variable& variable : request.inherited()) {
    // These two variables carry over only if they name a directory that is writable here too.
    const bool is_folder = variable.name() == "HOME" || variable.name() == "TMPDIR";
    if (is_folder && ::access(variable.value().c_str(), W_OK) != 0) continue;
    environment[variable.name()] = variable.value();
  }
  return environment;
}

// Activation may add to a variable of the job's, as it does to PATH, but may not replace it.
void restore_explicit(const pb::Prepare& request, Environment& environment) {
  for (const pb::Variable& variable : request.explicit_()) {
    std::string& value = environment[variable.name()];
    const bool extended = variable.name().ends_with("PATH") && !value.empty();
    if (!extended) value = variable.value();
  }
}

// The kernel would only say "Argument list too long".
bool check_sizes(const ProcessSpec& process, pb::Prepared& report) {
  const auto max_bytes = static_cast<size_t>(32 * ::sysconf(_SC_PAGESIZE));
  bool fits = true;
  const auto check = [&](size_t size, const std::string& what) {
    if (size < max_bytes) return;
    fits = false;
    add_problem(report, Severity::cannot_run,
                cat(what, " has ", size, " bytes, and Linux passes at most ", max_bytes - 1),
                "split it, or put the text in a file");
  };
  for (size_t i = 0; i < process.arguments.size(); ++i) {
    check(process.arguments[i].size(), cat("argument ", i));
  }
  for (const auto& [name, value] : process.environment) {
    check(name.size() + 1 + value.size(), cat("the variable ", in_quotes(name)));
  }
  return fits;
}

}  // namespace

Preparation prepare_host(const pb::Prepare& request, const Activation& last) {
  Preparation result;
  auto& [process, report, processors, share, near_gpu, is_python, is_wrapped, activation] = result;
  try {
    process.arguments.assign(request.command().begin(), request.command().end());
    process.ignored_signals = request.ignored_signals();
    process.directory = choose_directory(request, report);
    report.set_directory(process.directory);
    process.environment = inherit(request);
    erase_outer_launchers(process.environment);
    process.environment.erase(kCpuShareVariable);
    process.environment["PWD"] = process.directory;
    process.environment = with_variables(request.explicit_(), std::move(process.environment));
    if (!check_sizes(process, report)) return result;
    const Environment before = process.environment;
    if (before == last.before) {
      process.environment = last.after;
    } else if (!activate_software(request, process, report)) {
      return result;
    }
    activation = {before, process.environment};
    restore_explicit(request, process.environment);
    if (!process.arguments.empty()) find_command(request, process, report);
    is_python = !process.program.empty() && runs_python(process);
    is_wrapped = is_python && is_wrapper(process);
    if (request.find_port()) {
      report.set_free_port(find_free_port(request.first_port(), request.last_port()));
    }
    const Cpus allowed = allowed_cpus();
    share = parse_cpu_list(value_of(current_environment(), kCpuShareVariable));
    std::erase_if(share, [&](int cpu) { return !std::ranges::binary_search(allowed, cpu); });
    processors = find_processors(allowed);
    if (!share.empty()) processors = share_of(processors, share);
    if (request.inspect()) {
      inspect_host(process, report);
      return result;
    }
    if (request.list_packages()) list_packages(process, report);
    if (!request.count_gpus()) return result;
    const Gpus gpus = find_gpus(process.environment);
    report.set_gpus(gpus.count);
    for (const std::string& address : gpus.pci_addresses) near_gpu.push_back(cpus_near(address));
  } catch (const std::exception& error) {
    add_problem(report, Severity::cannot_start, error.what(), "");
  }
  return result;
}

}  // namespace hvd
