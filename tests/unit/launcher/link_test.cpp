// How a link batches its messages. resumption_test.cpp has the links that break.
#include "rpc/link.h"

#include <vector>

#include "common/io.h"
#include "launcher/hosts/waiting.h"
#include "rpc/write_queue.h"
#include "tests/unit/catch.h"
#include "tests/unit/launcher/link_loop.h"

namespace hvd {
namespace {

constexpr std::chrono::seconds kDeadline{60};

struct Stream {
  using Batches = std::vector<std::vector<int>>;

  Stream() {
    queue.open(
        [this](std::span<int> batch, std::function<void(bool)> done) {
          batches.emplace_back(batch.begin(), batch.end());
          on_written = std::move(done);
        },
        [this] { ++times_empty; });
  }

  void complete(bool ok = true) { std::exchange(on_written, nullptr)(ok); }

  WriteQueue<int> queue{link_loop()};
  Batches batches;
  std::function<void(bool)> on_written;
  int times_empty = 0;
};

void run_posted_callbacks() {
  bool has_run = false;
  link_loop().post([&] { has_run = true; });
  link_loop().run_until([&] { return has_run; });
}

TEST_CASE("messages go in one batch if they are sent together, or during a write") {
  Stream stream;
  for (const int message : {1, 2, 3}) stream.queue.push(message, 1);
  run_posted_callbacks();
  for (const int message : {4, 5}) {
    stream.queue.push(message, 1);
    run_posted_callbacks();
  }
  CHECK(stream.batches == Stream::Batches{{1, 2, 3}});
  CHECK(stream.queue.size() == 5);
  stream.complete();
  CHECK(stream.batches == Stream::Batches{{1, 2, 3}, {4, 5}});
  CHECK(stream.times_empty == 0);
  stream.complete();
  CHECK(stream.times_empty == 1);
  CHECK(stream.queue.size() == 0);
}

TEST_CASE("a batch ends with the message that fills it") {
  constexpr size_t kFull = WriteQueue<int>::kBatchBytes;
  Stream stream;
  int message = 0;
  for (const size_t bytes : {kFull - 1, size_t{1}, kFull * 9, size_t{1}}) {
    stream.queue.push(++message, bytes);
  }
  run_posted_callbacks();
  while (stream.on_written) stream.complete();
  CHECK(stream.batches == Stream::Batches{{1, 2}, {3}, {4}});
}

TEST_CASE("nothing more is written to a stream that is closed or has failed") {
  Stream stream;
  stream.queue.push(1, 1);
  SECTION("closed") {
    stream.queue.close();
    run_posted_callbacks();
    CHECK(stream.batches.empty());
  }
  SECTION("failed") {
    stream.queue.flush();
    stream.complete(false);
    stream.queue.push(2, 1);
    run_posted_callbacks();
    CHECK(stream.batches == Stream::Batches{{1}});
  }
}

TEST_CASE("the commands of a batch keep their shared parts, and get their own link's numbers") {
  auto [ours, theirs] = make_socket_pair();
  std::vector<pb::Command> obeyed;
  const LauncherLink agent(
      link_loop(), std::move(theirs),
      {.on_command = [&](const pb::Command& command) { obeyed.push_back(command); }});
  AgentLink launcher(link_loop(), std::move(ours), 600, {.on_sent = [] {}});

  // The lengths in front of these commands take one, two and three bytes.
  const std::vector<size_t> sizes{0, 1, 0, 200, 200, 0, 70'000, 0};
  for (size_t at = 0; at < sizes.size(); ++at) {
    pb::Command forwarded;
    forwarded.set_number(99);
    forwarded.set_events_received(99);
    forwarded.set_outputs_stored(99);
    forwarded.mutable_deliver()->set_table(at);
    pb::Command common;
    common.mutable_deliver()->set_frame(std::string(sizes[at], 'x'));
    const auto shared = share_command(common);
    launcher.send(forwarded, sizes[at] > 0 ? shared : nullptr);
  }
  REQUIRE(run_at_most(link_loop(), kDeadline, [&] { return obeyed.size() == sizes.size(); }));
  for (size_t at = 0; at < sizes.size(); ++at) {
    CHECK(obeyed[at].deliver().table() == at);
    CHECK(obeyed[at].deliver().frame() == std::string(sizes[at], 'x'));
    CHECK(obeyed[at].number() == at + 1);
    CHECK(obeyed[at].events_received() == 0);
    CHECK(obeyed[at].outputs_stored() == 0);
  }
}

TEST_CASE("output comes one piece at a time, however often it was asked for") {
  auto [ours, theirs] = make_socket_pair();
  LauncherLink agent(link_loop(), std::move(theirs), {.on_output_sent = [] {}});
  std::vector<int> workers;
  AgentLink launcher(
      link_loop(), std::move(ours), 600,
      {.on_output = [&](const pb::Output& output) { workers.push_back(output.worker()); },
       .on_sent = [] {}});
  for (const int worker : {1, 2, 3, 4}) {
    pb::Output output;
    output.set_worker(worker);
    agent.send(output);
  }
  for (const std::vector<int>& expected : {std::vector{1}, {1, 2}, {1, 2, 3}}) {
    launcher.read_output();
    launcher.read_output();
    REQUIRE(run_at_most(link_loop(), kDeadline, [&] { return workers.size() >= expected.size(); }));
    run_posted_callbacks();
    CHECK(workers == expected);
  }
}

}  // namespace
}  // namespace hvd
