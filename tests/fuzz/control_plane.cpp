// What the launcher and an agent read before gRPC: the greeting, a ticket, a standing agent's
// admission, the messages of the program that starts agents, and what resumes a link or a job. No
// address in an input is ever dialled.
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/io.h"
#include "common/strings.h"
#include "daemon/admission.h"
#include "launcher/hosts/agent_starter.h"
#include "launcher/hosts/node_server.h"
#include "launcher/job/takeover.h"
#include "launcher/node/command_filter.h"
#include "launcher/policy/elastic/restart_policy.h"
#include "proto/greeting.h"
#include "proto/variables.h"
#include "rpc/reverse_connection.h"
#include "tests/fuzz/harness.h"

namespace hvd::fuzz {
namespace {

struct Heard {
  std::string host;
  bool mismatch = false;
  std::string rest;  // What is left for gRPC.

  bool operator==(const Heard&) const = default;
};

std::optional<Heard> hear(std::string_view bytes, size_t write_size) {
  static auto* const loop = new EventLoop;
  auto [ours, theirs] = make_socket_pair();
  const Fd watcher(::dup(ours.get()));
  const auto is_drained = [&] {
    int unread = 0;
    return ::ioctl(watcher.get(), FIONREAD, &unread) == 0 && unread == 0;
  };
  std::optional<Heard> heard;
  const GreetingReader reader(*loop, std::move(ours), [&](const Greeting& greeting) {
    heard = {greeting.host, greeting.mismatch.has_value(),
             read_some(greeting.socket.get()).value_or("")};
  });
  for (size_t at = 0; at < bytes.size(); at += write_size) {
    write_all(theirs.get(), bytes.substr(at, write_size));
    loop->run_until([&] { return heard || is_drained(); });
    if (!heard) continue;
    heard->rest += bytes.substr(std::min(bytes.size(), at + write_size));
    break;
  }
  return heard;
}

void greeting(const std::string& bytes) {
  const std::optional<Heard> heard = hear(bytes, bytes.size());
  const size_t end = bytes.find('\n', bytes.find(kGreeting));
  require(heard.has_value() == (end != std::string::npos), "a greeting is missed or made up");
  require(hear(bytes, 13) == heard, "the greeting depends on how it arrives");
  if (!heard) fail(ErrorKind::system, "there is no greeting");
  require(heard->rest == bytes.substr(end + 1), "bytes of gRPC are lost");
}

void ticket(const std::string& word) {
  const Ticket read = Ticket::parse(word);
  require(read.port != 0 && !read.addresses.empty(), "a ticket leads nowhere");
  require(word.starts_with(read.secret + ',') && word.ends_with(',' + join(read.addresses, ",")),
          "a ticket has changed");
}

template <typename Message>
using Await = void (AdmissionChannel::*)(const std::function<void(std::optional<Message>)>&);

template <typename Message, Await<Message> await>
Message admission_message(const std::string& bytes) {
  static auto* const loop = new EventLoop;
  auto [ours, theirs] = make_socket_pair();
  write_all(theirs.get(), bytes);
  theirs.reset();
  AdmissionChannel channel(*loop, std::move(ours));
  std::optional<std::optional<Message>> heard;
  (channel.*await)([&](std::optional<Message> message) { heard.emplace(std::move(message)); });
  loop->run_until([&] { return heard.has_value(); });
  if (!*heard) fail(ErrorKind::system, "this is no message");
  return **heard;
}

void reservation(const std::string& bytes) {
  const auto asked = admission_message<ReservationRequest, &AdmissionChannel::await_request>(bytes);
  require(asked.slots >= 0 && asked.slots <= kMaxRanksPerHost, "it asks for ", asked.slots);
  require(asked.kind != ReservationRequest::Kind::wait || asked.ticket, "it waits in no place");
}

void admission(const std::string& bytes) {
  const auto reply = admission_message<AdmissionReply, &AdmissionChannel::await_reply>(bytes);
  require(reply.free_gpus >= 0 && reply.last_ticket >= 0 && reply.last_ticket < INT64_MAX,
          "a number is out of range");
}

// Whatever a starter prints, the launcher must go on to report it.
void errors(const std::string& text) {
  for (const auto& [name, status] : surely("srun's lines", [&] { return srun_exits(text); })) {
    require(!name.empty() && status.signal == 0, "a task has ended nowhere");
  }
  for (const Via via : {Via::ssh, Via::command, Via::srun}) {
    const HostError error = surely("the diagnosis", [&] {
      return diagnose({.via = via}, {"starter", ExitStatus{255}, text, via != Via::srun});
    });
    require(!error.text.empty(), "a failure has no description");
  }
}

// What anyone who reaches the endpoint of a job without a secret can send to its launcher.
void node(const std::string& bytes) {
  static auto* const loop = new EventLoop;
  auto [ours, theirs] = make_socket_pair();
  write_all(theirs.get(), bytes.substr(0, NodeChannel::kMaxMessageBytes * 2));
  theirs.reset();
  const JobSpec::Nodes job{.count = {3, 3}, .id = "run"};
  std::vector<pb::NodeMessage::Join> members;
  bool is_closed = false;
  const auto on_message = [&](const pb::NodeMessage& message) {
    if (hvd::refusal_of(message.join(), job, members).empty()) members.push_back(message.join());
  };
  const NodeChannel channel(*loop, std::move(ours), 60,
                            {on_message, [&](const std::string&) { is_closed = true; }});
  loop->run_until([&] { return is_closed; });
  if (members.empty()) fail(ErrorKind::system, "no node is admitted");
  require(members.size() == 1 ||
              (members.size() == 2 && members[0].node_rank() + members[1].node_rank() == 3),
          "a job has other nodes than 1 and 2");
}

// What anyone who listens at the endpoint can send to a node.
void command(const std::string& bytes) {
  pb::Command given;
  if (!given.ParseFromString(bytes)) fail(ErrorKind::system, "this is no command");
  const pb::Command taken = filter_command(given, {.hosts = {{.slots = 1}}});
  require(!taken.has_prepare() && !taken.has_input() && !taken.has_call_request() &&
              !taken.start().call(),
          "a node runs what the network gives it");
  Environment variables = with_variables(taken.start().defaults());
  for (const auto& worker : taken.start().workers())
    variables.merge(with_variables(worker.variables()));
  for (const auto& [name, value] : variables) {
    require(!contains(name, "PATH") && !name.starts_with("LD_") &&
                value.find_first_of("/ $;\n") == std::string::npos,
            "a node takes ", name, '=', value);
  }
}

// What any process of the job's user can send to an agent.
void request(const std::string& line) {
  const std::optional<resume::Request> read = resume::parse_request(line);
  if (!read) fail(ErrorKind::system, "this is no request");
  require(read->epoch >= 1 && resume::parse_request(resume::format_request(*read)) == read,
          "a request has changed");
}

// The file that a new launcher reads. The input flips bits of a valid one, after the line that
// names its version, so that no seed goes stale when the state gains a field.
void state(const std::string& flips) {
  std::string bytes =
      format_launcher_state({.spec = {.command = {"a"}, .hosts = {{"a", 2}}, .env = {{"A", ""}}},
                             .agents = {{.connect = {.via = Via::ssh}, .ranks = {0, 1}}}});
  const size_t start = bytes.find('\n') + 1;
  bytes.resize(std::max(bytes.size(), start + flips.size()));
  for (size_t at = 0; at < flips.size(); ++at) {
    bytes[start + at] = static_cast<char>(bytes[start + at] ^ flips[at]);
  }
  const LauncherState read = parse_launcher_state(bytes);
  const std::string again = format_launcher_state(read);
  require(format_launcher_state(surely("the state", [&] { return parse_launcher_state(again); })) ==
              again,
          "a state has changed");
}

// What an agent tells a new launcher. Both policies must take it or refuse it, and stay in bounds.
void agent_state(const std::string& bytes) {
  struct Unheard : PolicyEffects {
    void add_host(int, const Host&) override {}
    void release_host(int) override {}
    void spawn(const Generation&, int) override {}
    void signal(int, int) override {}
    void assign(const Generation&) override {}
    void gather(const Generation&, std::vector<std::string>) override {}
    void send(int, uint64_t, const frames::Frame&) override {}
    void abort_all(const std::string&) override {}
    void notify(const std::string&, const std::string&) override {}
    void warn(const std::string&) override {}
    void stopping(const Outcome&) override {}
  } effects;
  AgentStates agent_states{pb::AgentState()};
  if (!agent_states[0].value().ParseFromString(bytes))
    fail(ErrorKind::system, "this is no state of an agent");
  LauncherState stored{.spec = {.elastic = {.min_np = 1}}, .agents = {{.host = {"a", 2}}}};
  const auto adopt = [&](Policy&& policy) {
    const std::optional<Adoption> found = adoption_of(stored, agent_states);
    if (!found) fail(ErrorKind::system, "nothing can be taken over");
    policy.adopt(*found, Seconds(0));
    policy.host_ready(0, 2, 2);
    policy.tick(Seconds(0));
    require(policy.generation().placement.size() > 0, "a job has no ranks");
  };
  adopt(ElasticPolicy({}, effects, Seconds(0)));
  stored = {.size = 2, .agents = {{.host = {"a", 2}, .ranks = {0, 1}}}};
  adopt(StaticPolicy(Seconds(1), effects));
}

}  // namespace

Forms forms() {
  return {{"greeting", greeting},  {"ticket", ticket},           {"errors", errors},
          {"node", node},          {"command", command},         {"request", request},
          {"state", state},        {"agent_state", agent_state}, {"reservation", reservation},
          {"admission", admission}};
}

}  // namespace hvd::fuzz
