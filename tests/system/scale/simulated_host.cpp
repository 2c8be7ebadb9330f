#include "tests/system/scale/simulated_host.h"

#include <algorithm>
#include <csignal>

#include "common/random.h"
#include "common/strings.h"
#include "common/tcp.h"
#include "common/wire.h"
#include "proto/packing.h"

namespace hvd {
namespace {

constexpr size_t kKeptTables = 4;
constexpr int kBadAnswerStatus = 70;
constexpr double kStallSeconds = 60;

// The fields of runtime/bootstrap/peer_discovery.cpp, on a host with 128 cores and two networks.
std::string first_contribution(const std::string& boot_id) {
  std::string bytes;
  WireWriter out(bytes);
  out.bytes(boot_id).bytes("4026531840").number(128 << 20);
  out.number(0).number(3).number(10).number(20).number(512).bytes(std::string(16, '\xff'));
  return bytes;
}

std::string second_contribution(int host) {
  const std::string chance = random_bytes(2);
  const int port =
      32768 + static_cast<uint8_t>(chance[0]) % 110 * 256 + static_cast<uint8_t>(chance[1]);
  const std::string ending = cat(host / 250, '.', host % 250 + 1);
  std::string bytes;
  WireWriter(bytes).number(port).bytes("10.1." + ending).bytes("10.2." + ending);
  return bytes;
}

}  // namespace

SimulatedHost::SimulatedHost(EventLoop& loop, Fd socket, Shared& shared)
    : link_(loop, std::move(socket),
            {[this](const pb::Command& command) { obey(command); }, [] {}, [] {}}),
      relay_(loop, {[this](const pb::Deliver& delivery) { deliver(delivery); },
                    [this](pb::Event event) { link_.send(std::move(event)); }}),
      shared_(shared),
      backlog_(loop),
      boot_id_(cat(random_hex(4), '-', random_hex(2), '-', random_hex(2), '-', random_hex(2), '-',
                   random_hex(6), '\n')) {}

void SimulatedHost::obey(const pb::Command& command) {
  if (command.sample_request().is_poll()) {
    if (plot_ != "backlog") sample_workers(command.sample_request());
    return;
  }
  ++shared_.commands;
  shared_.bytes += command.ByteSizeLong();
  if (command.has_prepare()) prepare(command.prepare());
  if (command.has_probe()) probe(command.probe());
  if (command.start().relay() && !relay_.listens()) {
    relay_.listen(open_tcp_listener(true, 0, 0), {"127.0.0.1"});
  }
  for (const pb::Start::Worker& worker : command.start().workers()) join(worker.id(), false);
  if (command.has_deliver()) relay_.deliver(command.deliver());
  if (command.has_signal()) signal(command.signal().worker(), command.signal().number());
  if (command.has_sample_request())
    sample_after(command.sample_request(), plot_ == "backlog" ? 8 : 0);
  while (command.has_abort() && !ranks_.empty()) lose_peer(ranks_.begin()->first, command.abort());
  if (command.has_finish()) print(0, pb::Output::END, "");
}

void SimulatedHost::prepare(const pb::Prepare& request) {
  link_.set_timeout(request.failure_timeout());
  relay_.set_failure_timeout(request.failure_timeout());
  plot_ = request.command().at(0);
  victim_ = static_cast<int>(parse_integer(request.command().at(1)).value());
  pb::Event event;
  pb::Listener& listener = *event.mutable_prepared()->mutable_listener();
  listener.set_token(random_hex(8));
  pb::Address& address = *listener.add_addresses();
  address.set_interface("lo");
  address.set_ip("127.0.0.1");
  link_.send(std::move(event));
}

void SimulatedHost::probe(const pb::Probe& request) {
  pb::Event event;
  for (int i = 0; i < request.targets_size(); ++i) {
    event.mutable_probed()->add_targets()->add_addresses(0);
  }
  link_.send(std::move(event));
}

void SimulatedHost::sample_after(const pb::SampleRequest& request, int events) {
  if (events == 0 || ranks_.empty()) return sample_workers(request);
  pb::Event event = step_of(ranks_.begin()->first);
  event.mutable_rendezvous()->mutable_stalled();
  link_.send(std::move(event));
  backlog_.start(std::chrono::milliseconds(500), [=, this] { sample_after(request, events - 1); });
}

void SimulatedHost::sample_workers(const pb::SampleRequest& request) {
  pb::Event event;
  event.mutable_sample_reply()->set_round(request.round());
  for (const auto& [worker, rank] : ranks_) {
    pb::WorkerSample& sample = *event.mutable_sample_reply()->add_workers();
    sample.set_worker(worker);
    sample.set_phase(pb::WorkerSample::RUNNING);
    for (int age = 1; age <= 4; ++age) {
      pb::WorkerSample::Operation& ended = *sample.add_recent();
      ended.set_name(cat("gradients.", age));
      ended.set_age(kStallSeconds + age);
    }
    if (rank.stalled) {
      pb::WorkerSample::Operation& pending = *sample.add_pending();
      pending.set_name("gradients.0");
      pending.set_age(kStallSeconds);
    }
    if (request.stacks() == pb::SampleRequest::NONE) continue;
    pb::Stack& stack = *sample.add_stacks();
    for (int line = 1; line <= 10; ++line) {
      pb::Stack::Frame& frame = *stack.add_frames();
      frame.set_file("/home/user/project/train.py");
      frame.set_line(line);
      frame.set_function(rank.stalled ? "step" : "load_batch");
    }
  }
  link_.send(std::move(event));
}

void SimulatedHost::deliver(const pb::Deliver& delivery) {
  const frames::Frame& frame = decode(delivery.frame());
  for (const pb::Deliver::Recipient& recipient : delivery.recipients()) {
    const auto found = std::ranges::find(ranks_, recipient.connection(),
                                         [](const auto& entry) { return entry.second.connection; });
    if (found == ranks_.end()) continue;
    if (std::holds_alternative<frames::Assignment>(frame)) found->second.rank = recipient.rank();
    take(found->first, frame);
  }
}

const frames::Frame& SimulatedHost::decode(const std::string& packed) {
  std::deque<Shared::Table>& tables = shared_.tables;
  const auto known = std::ranges::find(tables, packed, &Shared::Table::packed);
  if (known != tables.end()) return known->frame;
  if (tables.size() == kKeptTables) tables.pop_front();
  frames::Decoder decoder;
  decoder.feed(unpack_frame(packed));
  tables.push_back({packed, decoder.next().value()});
  return tables.back().frame;
}

void SimulatedHost::signal(int worker, int number) {
  if (!ranks_.contains(worker)) return;
  if (number != SIGUSR1 && number != SIGUSR2) return end(worker, {.signal = number});
  if (number == SIGUSR1 && plot_ != "finish") return follow_plot(worker);
  print(worker, pb::Output::STDOUT, "done\n");
  end(worker, {});
}

void SimulatedHost::follow_plot(int worker) {
  if (plot_ == "fail" && worker == victim_) {
    print(worker, pb::Output::STDERR, "the cause\n");
    end(worker, {.code = 3});
  } else if ((plot_ == "stall" || plot_ == "backlog") && worker != victim_) {
    ranks_.at(worker).stalled = true;
    pb::Event event = step_of(worker);
    event.mutable_rendezvous()->mutable_stalled();
    link_.send(std::move(event));
  } else if (plot_ == "outage" && worker / ranks_.size() % 2 == 1) {
    ranks_.clear();
    pb::Event event;
    event.set_failed("the power is off");
    link_.send(std::move(event));
  }
}

void SimulatedHost::join(int worker, bool intact) {
  Rank& rank = ranks_[worker];
  rank.connection = ++last_connection_;
  rank.exchanges = 0;
  pb::Event event = step_of(worker);
  pb::Rendezvous::Joined& joined = *event.mutable_rendezvous()->mutable_joined();
  joined.set_commit(10 * rank.generation);
  joined.set_intact(intact);
  link_.send(std::move(event));
}

void SimulatedHost::take(int worker, const frames::Frame& frame) {
  Rank& rank = ranks_.at(worker);
  if (const auto* assignment = std::get_if<frames::Assignment>(&frame)) {
    elastic_ = assignment->elastic;
    rank.generation = assignment->generation;
    rank.size = static_cast<int>(assignment->host_of_rank.size());
    rank.host = assignment->host_of_rank.at(rank.rank);
    go_on(worker);
  } else if (const auto* gathered = std::get_if<frames::Gathered>(&frame)) {
    const bool is_right = std::ssize(gathered->by_rank) == rank.size &&
                          gathered->by_rank.at(rank.rank) == rank.contribution;
    is_right ? go_on(worker) : end(worker, {.code = kBadAnswerStatus});
  } else if (const auto* abort = std::get_if<frames::Abort>(&frame)) {
    elastic_ ? join(worker, false) : lose_peer(worker, abort->reason);
  } else if (std::holds_alternative<frames::Notice>(frame)) {
    rank.has_notice = true;
    if (rank.exchanges > 2) go_on(worker);
  } else {
    end(worker, {});
  }
}

// The next step after an answer.
void SimulatedHost::go_on(int worker) {
  Rank& rank = ranks_.at(worker);
  if (++rank.exchanges > 2) {
    if (std::exchange(rank.has_notice, false)) return join(worker, true);
    return print(worker, pb::Output::STDOUT,
                 cat("ready in generation ", rank.generation, " of size ", rank.size, '\n'));
  }
  rank.contribution =
      rank.exchanges == 1 ? first_contribution(boot_id_) : second_contribution(rank.host);
  pb::Event event = step_of(worker);
  event.mutable_rendezvous()->set_contributed(rank.contribution);
  link_.send(std::move(event));
}

void SimulatedHost::lose_peer(int worker, const std::string& reason) {
  pb::Event event = step_of(worker);
  event.mutable_rendezvous()->set_lost_peer(victim_);
  link_.send(std::move(event));
  print(worker, pb::Output::STDERR, cat("aborted: ", reason, '\n'));
  end(worker, {.code = 1});
}

void SimulatedHost::print(int worker, pb::Output::Kind kind, const std::string& text) {
  pb::Output output;
  output.set_worker(worker);
  output.set_kind(kind);
  output.set_data(text);
  link_.send(std::move(output));
}

void SimulatedHost::end(int worker, ExitStatus status) {
  pb::Event withdrawal = step_of(worker);
  withdrawal.mutable_rendezvous()->mutable_withdrew();
  link_.send(std::move(withdrawal));
  ranks_.erase(worker);
  pb::Event event;
  event.mutable_exited()->set_worker(worker);
  event.mutable_exited()->set_code(status.code);
  event.mutable_exited()->set_signal(status.signal);
  link_.send(std::move(event));
  print(worker, pb::Output::STDOUT, "");
  print(worker, pb::Output::STDERR, "");
}

pb::Event SimulatedHost::step_of(int worker) const {
  pb::Event event;
  event.mutable_rendezvous()->set_worker(worker);
  event.mutable_rendezvous()->set_connection(ranks_.at(worker).connection);
  return event;
}

}  // namespace hvd
