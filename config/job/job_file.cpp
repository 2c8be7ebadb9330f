#include "config/job/job_file.h"

#include <algorithm>
#include <climits>
#include <filesystem>
#include <functional>
#include <iterator>

#include "common/strings.h"
#include "config/hosts/host_list.h"
#include "config/job/settings.h"
#include "config/text/text_file.h"
#include "config/text/yaml_values.h"

namespace hvd {
namespace {

using Kind = Yaml::Kind;
using Node = const Yaml&;
using Text = const std::string&;

class Reader {
 public:
  Reader(Text path, bool is_job_file, JobSpec& spec, std::vector<std::string>& notices)
      : root_(parse_yaml(read_text_file(path), path)),
        folder_(std::filesystem::path(resolve_path(path)).parent_path()),
        is_job_file_(is_job_file),
        spec_(spec),
        notices_(notices) {}

  void read() {
    if (root_->kind == Kind::null && !is_job_file_) return;
    root_->expect(Kind::map, "a mapping of keys, such as 'command: python train.py'");
    Keys keys = horovod_keys();
    if (is_job_file_) {
      check_version(*root_, "job files");
      keys.merge(job_keys());
      spec_.workdir = folder_;
    }
    read_map(*root_, keys);
    check_not_both(*root_, "hosts", "hostfile");
  }

 private:
  void read_map(Node node, const Keys& keys, Text hint = "") {
    read_keys(node, keys, hint, [this](Text key, Text notice) {
      // Horovod's older examples have the second, which Horovod itself now passes over.
      if (is_job_file_ && key != "hide_timestamp") return false;
      notices_.push_back(notice);
      return true;
    });
  }

  static void check_not_both(Node map, Text one, Text other) {
    if (map.find(one) == nullptr || map.find(other) == nullptr) return;
    reject(map.find(other)->location, ": give either '", one, "' or '", other, "', not both");
  }

  std::string path_of(Node node) const {
    return node.read("a path", [&](Text text) { return resolve_path(text, folder_); });
  }

  Keys job_keys() {
    return {
        {"version", [](Node) {}},
        {"name", [&](Node n) { spec_.name = text_of(n); }},
        {"command", [&](Node n) { spec_.command = list_of(n, shell_split); }},
        {"np", [&](Node n) { spec_.np = n.read("a whole number or auto", parse_np); }},
        {"hosts", [&](Node n) { read_hosts(n); }},
        {"hostfile",
         [&](Node n) {
           const std::string path = path_of(n);
           spec_.hosts = prefix_errors(n.location, [&] { return read_host_file(path); });
         }},
        {"slots_per_host",
         [&](Node n) { spec_.slots_per_host = count_of(n, 1, kMaxRanksPerHost); }},
        {"oversubscribe", [&](Node n) { spec_.oversubscribe = boolean_of(n); }},
        {"workdir",
         [&](Node n) {
           spec_.workdir = path_of(n);
           spec_.workdir_required = true;
         }},
        {"env", [&](Node n) { read_variables(n); }},
        {"torch_env", [&](Node n) { spec_.torch_env = boolean_of(n); }},
        {"software", [&](Node n) { read_software(n); }},
        {"connect", [&](Node n) { read_connect(n); }},
        {"network", [&](Node n) { read_network(n); }},
        {"output", [&](Node n) { read_output(n); }},
        {"grace_period",
         [&](Node n) { spec_.grace_period = n.read("a duration", parse_duration); }},
        {"failure_timeout",
         [&](Node n) { spec_.failure_timeout = n.read("a duration", parse_timeout); }},
        {"restarts", [&](Node n) { spec_.restarts = count_of(n, 0, kMaxRestarts); }},
        {"bind", [&](Node n) { spec_.bind = boolean_of(n); }},
        {"elastic", [&](Node n) { read_elastic(n); }},
    };
  }

  void read_elastic(Node node) {
    JobSpec::Elastic& elastic = spec_.elastic;
    const auto read_script = [&](Text text) { return resolve_script(text, folder_); };
    const auto read_cooldown = [&](Node n) {
      const std::vector<std::string> ends = list_of(n, split_words);
      elastic.cooldown = prefix_errors(n.location, [&] { return parse_cooldown(ends); });
    };
    read_map(node,
             {{"discovery_script",
               [&](Node n) { elastic.discovery_script = n.read("a command", read_script); }},
              {"min_np", [&](Node n) { elastic.min_np = count_of(n, 1, kMaxRanks); }},
              {"max_np", [&](Node n) { elastic.max_np = count_of(n, 1, kMaxRanks); }},
              {"slots_per_host",
               [&](Node n) { spec_.slots_per_host = count_of(n, 1, kMaxRanksPerHost); }},
              {"timeout", [&](Node n) { elastic.timeout = n.read("a duration", parse_timeout); }},
              {"reset_limit", [&](Node n) { elastic.reset_limit = count_of(n, 0, INT_MAX); }},
              {"cooldown_range", read_cooldown}});
    if (!elastic.wanted()) {
      reject(node.location, ": an elastic job needs 'discovery_script' or 'min_np'");
    }
    for (const char* key : {"hosts", "hostfile"}) {
      if (elastic.discovery_script.empty() || root_->find(key) == nullptr) continue;
      reject(node.location, ": give either '", key, "' or 'discovery_script', not both");
    }
  }

  void read_hosts(Node node) {
    if (node.kind != Kind::list) {
      spec_.hosts = node.read("a list of hosts, such as [a:4, b:4]", parse_host_list);
      return;
    }
    std::vector<Host> entries;
    for (const auto& item : node.items) {
      std::ranges::move(
          item->kind == Kind::map ? read_host(*item) : item->read("a host", parse_host_entries),
          std::back_inserter(entries));
      if (entries.size() > kMaxRanks) {
        reject(item->location, ": over the limit of ", kMaxHosts, " hosts");
      }
    }
    spec_.hosts = prefix_errors(node.location, [&] { return merge_hosts(entries); });
    if (spec_.hosts.empty()) reject(node.location, ": the list names no host with a slot");
  }

  std::vector<Host> read_host(Node node) {
    std::vector<Host> hosts;
    Host details;
    const auto read_user = [&](Text text) { check_user_name(details.user = text); };
    read_map(node,
             {{"name", [&](Node n) { hosts = n.read("a host name", parse_host_entries); }},
              {"slots", [&](Node n) { details.slots = count_of(n, 0, kMaxRanksPerHost); }},
              {"user", [&](Node n) { n.read("a user name", read_user); }},
              {"port", [&](Node n) { details.port = n.read("a port", parse_port); }},
              {"gpus", [&](Node n) { details.gpus = read_gpus(n); }}},
             "; NAME:SLOTS is written without a blank");
    if (hosts.empty()) reject(node.location, ": this host needs a 'name'");
    // Each host of a range gets its own copy of the list.
    gpus_ += hosts.size() * details.gpus.size();
    if (gpus_ > kMaxRanks) reject(node.location, ": over the limit of ", kMaxRanks, " GPUs");
    for (Host& host : hosts) {
      if (details.slots) host.slots = details.slots;
      if (!details.user.empty()) host.user = details.user;
      host.port = details.port;
      host.gpus = details.gpus;
    }
    return hosts;
  }

  static std::vector<std::string> read_gpus(Node node) {
    std::vector<std::string> gpus = gpus_of(node);
    if (gpus.empty()) reject(node.location, ": name at least one GPU, or leave 'gpus' out");
    return gpus;
  }

  void read_variables(Node node) {
    for (const auto& [name, value] : node.expect(Kind::map, "a mapping of NAME: value").entries) {
      name->read("a name", check_variable_name);
      if (value->kind == Kind::null) {
        reject(name->location, ": ", in_quotes(name->text),
               " has no value; write NAME: value, with a ",
               "blank after the colon, and put '', '~' or 'null' in quotes");
      }
      spec_.env[name->text] = text_of(*value, "text (put it in quotes)");
    }
  }

  void read_software(Node node) {
    auto& software = spec_.software;
    const auto resolve = [&](Text text) { return resolve_name_or_path(text, folder_); };
    read_map(node,
             {{"conda", [&](Node n) { software.conda = n.read("a name or a path", resolve); }},
              {"venv", [&](Node n) { software.venv = path_of(n); }},
              {"expect", [&](Node n) { software.expect = path_of(n); }}});
    check_not_both(node, "conda", "venv");
  }

  void read_connect(Node node) {
    auto& connect = spec_.connect;
    read_map(
        node,
        {{"via", [&](Node n) { connect.via = n.read("ssh, agent, srun or command", parse_via); }},
         {"port", [&](Node n) { connect.port = n.read("a port", parse_port); }},
         {"identity_file", [&](Node n) { connect.identity_file = path_of(n); }},
         {"credentials", [&](Node n) { connect.credentials = path_of(n); }},
         {"command", [&](Node n) { connect.command = list_of(n, shell_split); }},
         {"remote_hvdrun", [&](Node n) { connect.remote_hvdrun = text_of(n, "a path"); }},
         {"start_timeout",
          [&](Node n) { connect.start_timeout = n.read("a duration", parse_timeout); }}});
    if (connect.command.empty()) return;
    if (connect.via == Via::unset) connect.via = Via::command;
    connect.command[0] = prefix_errors(
        node.location, [&] { return resolve_name_or_path(connect.command[0], folder_); });
  }

  void read_network(Node node) {
    auto& network = spec_.network;
    const auto read_interfaces = [&](Node n) {
      const std::string list = join(list_of(n, split_list), ",");
      network.interfaces = prefix_errors(n.location, [&] { return parse_interfaces(list); });
    };
    read_map(node, {{"interfaces", read_interfaces},
                    {"port_range", [&](Node n) {
                       network.ports = n.read("a range such as 20000-20100", parse_port_range);
                     }}});
  }

  void read_output(Node node) {
    read_map(node, {{"directory", [&](Node n) { spec_.output.directory = path_of(n); }},
                    {"timestamps", [&](Node n) { spec_.output.timestamps = boolean_of(n); }},
                    {"prefix", [&](Node n) { spec_.output.prefix = boolean_of(n); }},
                    {"ranks", [&](Node n) {
                       const std::string list = join(list_of(n, split_list), ",");
                       spec_.output.ranks =
                           prefix_errors(n.location, [&] { return parse_ranks(list); });
                     }}});
  }

  Keys horovod_keys() {
    std::map<std::string, Keys> sections;
    for (const Setting& setting : all_settings()) {
      const auto parts = split(setting.path, '.');
      sections[parts[0]][parts[1]] = [this, &setting](Node n) { read_setting(setting, n); };
    }
    Keys keys{{"controller", [&](Node n) { read_controller(n); }}};
    for (const auto& section : sections) {
      keys[section.first] = [this, section](Node n) {
        // As in Horovod, this section turns the check on over an inherited variable.
        if (section.first == "stall_check" && !n.entries.empty()) {
          spec_.settings["stall_check.enabled"] = "true";
        }
        read_map(n, section.second);
      };
    }
    return keys;
  }

  void read_setting(const Setting& setting, Node node) {
    std::string& value = spec_.settings[setting.path];
    if (setting.is_toggle()) {
      value = boolean_of(node) ? "true" : "false";
    } else if (setting.type == Setting::Type::path && is_job_file_ && node.text != "DYNAMIC") {
      value = path_of(node);
    } else {
      value = node.read("a single value", [&](Text text) { return setting.parse(text); });
    }
  }

  void read_controller(Node node) {
    const std::string name = lower_case(text_of(node, "gloo or mpi"));
    if (name == "gloo") return;
    if (name != "mpi") reject(node.location, ": expected gloo or mpi, not ", in_quotes(node.text));
    notices_.emplace_back("controller mpi: hvdrun starts the job itself, without mpirun");
  }

  Yaml::Ptr root_;
  std::string folder_;
  bool is_job_file_;
  JobSpec& spec_;
  std::vector<std::string>& notices_;
  size_t gpus_ = 0;
};

}  // namespace

void read_job_file(const std::string& path, JobSpec& spec, std::vector<std::string>& notices) {
  Reader(path, true, spec, notices).read();
}

void read_config_file(const std::string& path, JobSpec& spec, std::vector<std::string>& notices) {
  Reader(path, false, spec, notices).read();
}

}  // namespace hvd
