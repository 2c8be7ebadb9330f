#include "launcher/hosts/remote_command.h"

#include <algorithm>
#include <filesystem>

#include "common/error.h"
#include "common/strings.h"
#include "common/text.h"
#include "config/hosts/host_list.h"

namespace hvd {
namespace {

constexpr std::string_view kMissing = "hvdrun-is-missing";
constexpr std::string_view kPlaceholder = "{host}";

// ssh exits with this for every failure of its own, in all versions.
constexpr int kSshFailure = 255;

// A failure of ssh's own is tried again whatever it says. Its symptom only supplies the fix, or
// spares a wait that is known to be in vain. Other programs have no such status, and need one.
struct Symptom {
  std::string_view text;
  bool retryable;
  std::string_view fix;
};

constexpr std::string_view kCheckHost = "check that the host is up and takes connections there";
constexpr std::string_view kCheckName = "check the name's spelling, or use an address";
constexpr std::string_view kCheckConfiguration = "check your ssh configuration";
constexpr std::string_view kRaiseLimit = "check ulimit -u and ulimit -v there";
constexpr std::string_view kNoSuchPod = "(NotFound)";
constexpr Symptom kSymptoms[] = {
    {"Permission denied (", false,
     "ssh must work without a prompt: use ssh-copy-id, ssh-add, or -i KEY (a jump host takes its "
     "key from ~/.ssh/config)"},
    {"Too many authentication failures", false,
     "give -i KEY, and set IdentitiesOnly in ~/.ssh/config"},
    {"Host key verification failed", false,
     "connect once by hand to check and accept its key, or set StrictHostKeyChecking in "
     "~/.ssh/config"},
    {"Unable to negotiate", false, kCheckConfiguration},
    {"configuration option", false, kCheckConfiguration},
    {"Bad owner or permissions", false, kCheckConfiguration},
    {"administratively prohibited", false, "the jump host must allow TCP forwarding to it"},
    {"Could not resolve hostname", true, kCheckName},
    // The rest are the C library's words, which a jump host passes on too.
    {"Name or service not known", true, kCheckName},
    {"failure in name resolution", true, kCheckName},
    {"Connection refused", true, kCheckHost},
    {"No route to host", true, kCheckHost},
    {"Network is unreachable", true, kCheckHost},
    {"timed out", true, kCheckHost},
    // An agent, a shell or ssh that has met a limit.
    {"cannot start a thread", true, kRaiseLimit},
    {"fork: ", true, kRaiseLimit},
    // A pod that is not running yet.
    {"container not found", true, "check that the pod is running"},
    {"does not have a host assigned", true, "check that the pod is running"},
    {kNoSuchPod, true, "check the pod's name and namespace"},
};

std::vector<std::string> ssh_command(const JobSpec::Connect& connect, const Host& host) {
  // ssh runs without a terminal, so a prompt could never be answered.
  std::vector<std::string> words{"ssh", "-T", "-o", "BatchMode=yes"};
  const int port = host.port != 0 ? host.port : connect.port;
  if (port != 0) words.insert(words.end(), {"-p", cat(port)});
  if (!connect.identity_file.empty()) words.insert(words.end(), {"-i", connect.identity_file});
  if (!host.user.empty()) words.insert(words.end(), {"-l", host.user});
  words.insert(words.end(), connect.ssh_arguments.begin(), connect.ssh_arguments.end());
  // The launcher ends an ssh that it has replaced, so none may carry other sessions.
  words.insert(words.end(), {"-o", "ControlMaster=no"});
  // With a quieter level, a refused key would look like a dropped login, and be offered again.
  words.insert(words.end(), {"-o", "LogLevel=INFO", host.name});
  return words;
}

std::vector<std::string> substitute_command(std::vector<std::string> words, const Host& host) {
  const std::string target = host.user.empty() ? host.name : cat(host.user, '@', host.name);
  bool placed = false;
  for (std::string& word : words) {
    for (size_t at = 0; (at = word.find(kPlaceholder)) != std::string::npos; placed = true) {
      word.replace(at, kPlaceholder.size(), target);
    }
  }
  const auto separator = std::ranges::find(words, "--");
  const std::string program = std::filesystem::path(words[0]).filename();
  const bool is_kubectl = program == "kubectl" || program == "oc";
  const bool lacks_separator = separator == words.end();
  if (!placed) words.insert(is_kubectl ? separator : words.end(), target);
  if (is_kubectl && lacks_separator) words.emplace_back("--");
  return words;
}

std::string quoted_path(const std::string& path) {
  if (path.starts_with('-')) return shell_quote("./" + path);  // The shell's commands have options.
  return path.starts_with("~/") ? "~/" + shell_quote(path.substr(2)) : shell_quote(path);
}

}  // namespace

std::vector<std::string> remote_shell(const JobSpec::Connect& connect, const Host& host) {
  auto words = connect.via == Via::command ? substitute_command(connect.command, host)
                                           : ssh_command(connect, host);
  words.emplace_back("sh");
  return words;
}

std::string agent_script(const JobSpec::Connect& connect, const std::string& argument) {
  const std::string candidates = connect.remote_hvdrun.empty()
                                     ? shell_quote(own_executable()) + " hvdrun"
                                     : quoted_path(connect.remote_hvdrun);
  return cat("for p in ", candidates, R"(; do command -v "$p" >/dev/null && exec "$p" )", argument,
             "; done; echo ", kMissing, " >&2; exit 127");
}

HostError diagnose(const JobSpec::Connect& connect, const FailedStart& start) {
  const auto& [program, status, errors, is_ssh] = start;
  if (contains(errors, kMissing)) {
    return {connect.remote_hvdrun.empty() ? cat("hvdrun is not installed there, neither as ",
                                                own_executable(), " nor on PATH")
                                          : cat("there is no hvdrun at ", connect.remote_hvdrun),
            installation_fix()};
  }

  // Several nodes may have written this error, through one srun.
  if (const size_t at = errors.rfind("cannot call the launcher back"); at != std::string::npos) {
    return {split(errors.substr(at), '\n')[0],
            "open a range of TCP ports to the launcher's machine, and give it as --port-range"};
  }
  const std::string said = last_lines(errors);
  for (const Symptom& symptom : kSymptoms) {
    if (contains(errors, symptom.text)) {
      return {.text = said,
              .fix = std::string(symptom.fix),
              .retryable = symptom.retryable,
              .is_answer = symptom.text == kNoSuchPod};
    }
  }
  const std::string text = cat(program, ' ', status ? status->text() : "ended",
                               " before an agent answered", said.empty() ? "" : ": ", said);
  if (!status) return {text};
  if (is_ssh && status->number() == kSshFailure) {
    return {.text = text,
            .fix =
                "check that ssh logs in there, and that no server on the way is at its "
                "MaxStartups",
            .retryable = true,
            .is_drop = true};
  }
  return {text, status->number() == 0
                    ? "it must pass its standard input on, as kubectl exec -i does"
                    : ""};
}

// srun says "srun: error: n[1-2]: tasks 0-1: Exited with exit code 127".
std::vector<std::pair<std::string, ExitStatus>> srun_exits(const std::string& errors) {
  std::vector<std::pair<std::string, ExitStatus>> exits;
  for (const std::string& line : split(errors, '\n')) {
    const auto words = split_words(line);
    if (words.size() < 6 || words[1] != "error:" || !words[3].starts_with("task")) continue;
    const ExitStatus status{static_cast<int>(parse_integer(words.back()).value_or(1))};
    try {
      for (std::string& name : expand_names(words[2].substr(0, words[2].size() - 1))) {
        exits.emplace_back(std::move(name), status);
      }
    } catch (const Error&) {
      continue;  // The nodes' prologs write here too.
    }
  }
  return exits;
}

std::string installation_fix() {
  return cat("install hvdrun ", HVDRUN_VERSION,
             " there, or say where it is with --remote-hvdrun PATH");
}

}  // namespace hvd
