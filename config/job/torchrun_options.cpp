#include "config/job/torchrun_options.h"

#include <algorithm>
#include <cctype>

#include "config/job/torchrun_values.h"
#include "config/options/value_types.h"

namespace hvd {
namespace {

using Text = const std::string&;

std::string parse_backend(Text text) {
  if (text == "c10d" || text == "static") return text;
  reject("expected c10d or static, not ", in_quotes(text),
         "; hvdrun needs no server, so name one of the job's nodes in --rdzv-endpoint");
}

std::vector<int> read_local_ranks(const OptionInput& input) {
  if (input.node.kind == Yaml::Kind::scalar && input.node.text.empty()) return {};
  return parse_list(input, parse_ranks);
}

void read_rendezvous_settings(Invocation& in, Text text) {
  JobSpec::Torchrun& torchrun = in.spec.torchrun;
  for (const std::string& item : split_list(text)) {
    const size_t equals = item.find('=');
    if (equals == std::string::npos) reject("expected KEY=VALUE, not ", in_quotes(item));
    const std::string key(trim(item.substr(0, equals)));
    const std::string value(trim(item.substr(equals + 1)));
    if (key == "join_timeout" || key == "timeout") {
      torchrun.join_timeout = prefix_errors(key, [&] { return parse_timeout(value); });
    } else if (key == "last_call_timeout") {
      torchrun.last_call = prefix_errors(key, [&] { return parse_duration(value); });
    } else if (key == "is_host") {
      torchrun.is_host = boolean_of({Yaml::Kind::scalar, key, value});
    } else {
      in.notices.push_back("ignored in --rdzv-conf: " + item);
    }
  }
}

template <typename Field, typename Parse>
OptionValue parsed(Field& field, const char* placeholder, Parse parse, const char* type = "text") {
  return scalar_value(field, placeholder, "a single value", type, parse);
}

// The key is left out of a job file that has its default.
OptionValue optional_duration(double& seconds, double (*parse)(Text)) {
  return scalar_value(seconds, "TIME", "a duration", "duration", parse);
}

Option ignored(Invocation& in, const char* flag, const char* placeholder) {
  return {{flag},
          "",
          notice_value(in.notices, placeholder, cat("ignored ", flag)),
          "Accepted, and named as ignored"};
}

// clang-format off
Options node_options(Invocation& in) {
  JobSpec::Nodes& nodes = in.spec.nodes;
  JobSpec::Torchrun& torchrun = in.spec.torchrun;
  return {
    {{"--nproc-per-node"}, "torchrun.nproc_per_node", parsed(nodes.ranks, "N", parse_ranks_per_node, "ranks_per_node"),
     "Ranks on this node: a number, `gpu`, `cpu` or `auto`", "1"},
    {{"--nnodes"}, "torchrun.nnodes", parsed(nodes.count, "N[:MAX]", parse_node_range, "node_range"),
     "How many nodes each run this command", "1", {.details = "See [Moving from torchrun](torchrun.md)."}},
    {{"--standalone"}, "torchrun.standalone", switch_value(nodes.standalone), "Run on this node alone"},
    {{"--node-rank"}, "torchrun.node_rank", count_value(nodes.rank, 0, kMaxHosts - 1),
     "This node's place. Without `c10d`, node 0 leads the job", "0"},
    {{"--master-addr"}, "torchrun.master_addr", parsed(nodes.master_address, "HOST", parse_address),
     "Where node 0 is", "127.0.0.1"},
    {{"--master-port"}, "torchrun.master_port", count_value(nodes.master_port, 0, 65535, "PORT"),
     "The port at which nodes meet. On one node it is `MASTER_PORT`", "29500"},
    {{"--rdzv-backend"}, "torchrun.rdzv_backend", parsed(nodes.backend, "NAME", parse_backend, "enum c10d static"),
     "`static`, or `c10d` for nodes without `--node-rank`", "`static`"},
    {{"--rdzv-endpoint"}, "torchrun.rdzv_endpoint", parsed(nodes.endpoint, "HOST[:PORT]", parse_endpoint),
     "Where nodes meet, in place of `--master-addr`", "port 29400 with `c10d`"},
    {{"--rdzv-id"}, "torchrun.rdzv_id", text_value(nodes.id, "ID"), "A name that all the job's nodes must give"},
    {{"--rdzv-conf"}, "", action_value("KEY=VALUE,...", [&in](Text text) { read_rendezvous_settings(in, text); }),
     "Sets `join_timeout`, `last_call_timeout` and `is_host`, and names the rest as ignored"},
    {{}, "torchrun.join_timeout", optional_duration(torchrun.join_timeout, parse_timeout),
     "For the nodes to meet. `--start-timeout` sets it too", "10m"},
    {{}, "torchrun.last_call_timeout", optional_duration(torchrun.last_call, parse_duration),
     "With enough nodes, how long to wait for one more", "5s"},
    {{}, "torchrun.is_host", switch_value(torchrun.is_host),
     "With `c10d`, whether this node leads the job", "whether it has the endpoint's address"},
    {{"--local-addr"}, "torchrun.local_addr", parsed(nodes.local_address, "HOST", parse_address),
     "On the node that leads, the workers' `MASTER_ADDR`"},
    {{"--secret-file"}, "torchrun.secret_file", path_value(torchrun.secret_file, "FILE"),
     "What the nodes prove to each other", "a mounted secret, or one in the home directory",
     {.variable = "HVDRUN_SECRET_FILE", .details = "See [the secret](torchrun.md#the-nodes-secret)."}},
  };
}

Options worker_options(Invocation& in) {
  JobSpec& spec = in.spec;
  JobSpec::Torchrun& torchrun = spec.torchrun;
  JobSpec::Output& output = spec.output;
  return {
    {{"--max-restarts"}, "", count_value(spec.restarts, 0, kMaxRestarts), "The same as `--restarts`"},
    {{"--shutdown-timeout"}, "", duration_value(spec.grace_period), "The same as `--grace-period`"},
    {{"--numa-binding"}, "", action_value("MODE", [&spec](Text) { spec.bind = true; }), "The same as `--bind`, whatever the mode"},
    {{"--role"}, "torchrun.role", text_value(torchrun.role, "NAME"), "The workers' `ROLE_NAME`", "`default`"},
    {{"-m", "--module"}, "torchrun.module", switch_value(torchrun.module), "Run the command as `python -m` does"},
    {{"--no-python"}, "torchrun.no_python", switch_value(torchrun.no_python), "Never put Python before the command"},
    {{"--virtual-local-rank"}, "torchrun.virtual_local_rank", switch_value(torchrun.virtual_local_rank),
     "Show each worker only its own GPU, with `LOCAL_RANK=0`"},
    {{"--log-dir"}, "torchrun.log_dir", path_value(output.log_directory, "DIR"),
     "Where the next two write", "a new temporary directory"},
    {{"-r", "--redirects"}, "torchrun.redirects", parsed(output.redirects, "STREAMS", parse_stream_set, "streams"),
     "Write to files instead: 1 is output, 2 errors, 3 both", "", {.details = "`0:1,1:3` gives a value for each local rank."}},
    {{"-t", "--tee"}, "torchrun.tee", parsed(output.tee, "STREAMS", parse_stream_set, "streams"),
     "Write to files as well, and show with a prefix"},
    {{"--log-line-prefix-template"}, "torchrun.log_line_prefix_template", text_value(output.tee_prefix, "TEXT"),
     "That prefix, which may also have `${rank}` and `${hostname}`", "`[${role_name}${local_rank}]:`"},
    {{"--local-ranks-filter"}, "torchrun.local_ranks_filter", field_value(output.local_ranks, "LIST", "ranks", read_local_ranks),
     "Show only these local ranks' output"},
    {{"--print-completion"}, "", text_value(in.shell, "SHELL").then([&in] { in.action = Invocation::Action::completion; }),
     "The same as `--completion`"},
    ignored(in, "--run-path", ""),
    ignored(in, "--monitor-interval", "TIME"),
    ignored(in, "--start-method", "NAME"),
    ignored(in, "--exit-barrier-timeout", "TIME"),
    ignored(in, "--signals-to-handle", "LIST"),
    ignored(in, "--event-log-handler", "NAME"),
    ignored(in, "--logs-specs", "NAME"),
    ignored(in, "--duplicate-stdout-filters", "LIST"),
    ignored(in, "--duplicate-stderr-filters", "LIST"),
  };
}
// clang-format on

std::string variable_for(const std::string& flag) {
  std::string name = "PET_";
  for (const unsigned char c : flag.substr(2))
    name += c == '-' ? '_' : static_cast<char>(std::toupper(c));
  return name;
}

}  // namespace

Options torchrun_options(Invocation& invocation) {
  Options options = node_options(invocation);
  std::ranges::move(worker_options(invocation), std::back_inserter(options));
  for (Option& option : options) {
    option.traits.torchrun = true;
    if (option.flags.empty() || !option.traits.variable.empty()) continue;
    option.traits.variable = variable_for(option.flags.back());
  }
  return options;
}

}  // namespace hvd
