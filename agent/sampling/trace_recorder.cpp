#include "agent/sampling/trace_recorder.h"

#include <algorithm>

#include "common/io.h"
#include "common/strings.h"
#include "proto/debugging.h"

namespace hvd {
namespace {

// A flight recorder's entries last this long at 250,000 operations a second.
constexpr std::chrono::milliseconds kPollPeriod{2};
// For each worker. Beyond it, its Python waits and its operations are missed.
constexpr size_t kMaxBacklogBytes = size_t{4} << 20;
constexpr size_t kMaxLineBytes = size_t{64} << 10;

// Takes about `size` bytes, up to the end of a line.
std::string take_lines(std::string& lines, size_t size) {
  const size_t end = std::min(lines.find('\n', size), lines.size() - 1) + 1;
  std::string taken = lines.substr(0, end);
  lines.erase(0, end);
  return taken;
}

}  // namespace

TraceRecorder::TraceRecorder(EventLoop& loop, Samplers& samplers, const std::string& name,
                             const pb::TraceRequest& first)
    : loop_(loop),
      samplers_(samplers),
      id_(first.id()),
      sampling_period_(first.sampling_period()),
      timer_(loop) {
  listener_.emplace(loop, name + debugging::kTraceSuffix, "a trace",
                    std::bind_front(&TraceRecorder::accept, this));
  poll_operations();
}

TraceRecorder::~TraceRecorder() {
  for (auto& [worker, sampler] : samplers_) sampler.set_traced(false);
}

pb::TraceReply TraceRecorder::answer(const pb::TraceRequest& request) {
  pb::TraceReply reply;
  if (listener_) request.stop() ? stop() : include_workers(request);
  const size_t share = request.max_bytes() / std::max<size_t>(workers_.size(), 1);
  bool is_over = !listener_ && connections_.empty();
  for (auto& [worker, traced] : workers_) {
    pb::TraceReply::Records& records = *reply.add_records();
    records.set_worker(worker);
    if (!traced.records.empty()) records.set_lines(take_lines(traced.records, share));
    is_over = is_over && traced.records.empty();
  }
  reply.set_is_over(is_over);
  for (auto next = connections_.begin(); next != connections_.end();) {
    const auto connection = next++;
    if (std::exchange(connection->is_paused, false)) read(connection);
  }
  return reply;
}

// Workers may start, and their monitors too, while the trace lasts.
void TraceRecorder::include_workers(const pb::TraceRequest& request) {
  for (auto& [worker, sampler] : samplers_) {
    if (!request.workers().empty() && std::ranges::count(request.workers(), worker) == 0) continue;
    Traced& traced = workers_[worker];
    if (!traced.operations) {
      sampler.set_traced(true);
      traced.operations.emplace(sampler.recorder());
    }
    traced.was_asked = traced.was_asked || start_tracing(sampler.python());
  }
}

void TraceRecorder::poll_operations() {
  timer_.start(kPollPeriod, [this] { poll_operations(); });
  for (auto& [worker, traced] : workers_) {
    const auto sampler = samplers_.find(worker);
    if (sampler == samplers_.end() || traced.records.size() > kMaxBacklogBytes) continue;
    if (traced.operations) traced.records += traced.operations->read(sampler->second.recorder());
  }
}

void TraceRecorder::accept(Fd socket) {
  read(connections_.insert(connections_.end(), {.socket = Watched(loop_, std::move(socket))}));
}

void TraceRecorder::read(Connections::iterator connection) {
  const std::optional<std::string> bytes = read_some(connection->socket.get());
  std::string& unread = connection->unread.append(bytes.value_or(""));
  bool is_sound = bytes != "";
  if (connection->worker == nullptr && contains(unread, "\n")) is_sound = greet(*connection);
  if (Traced* const worker = connection->worker) {
    const size_t whole = unread.rfind('\n') + 1;
    worker->records.append(unread, 0, whole);
    unread.erase(0, whole);
    connection->is_paused = worker->records.size() > kMaxBacklogBytes;
  }
  if (!is_sound || unread.size() > kMaxLineBytes) {
    connections_.erase(connection);
  } else if (!connection->is_paused) {
    connection->socket.when_readable([this, connection] { read(connection); });
  }
}

bool TraceRecorder::greet(Connection& connection) {
  const auto id = parse_integer(trim(std::exchange(connection.unread, "")));
  const auto found = workers_.find(static_cast<int>(id.value_or(-1)));
  if (found == workers_.end() || !listener_) return false;
  connection.worker = &found->second;
  return write_all(connection.socket.get(), cat(sampling_period_, '\n'));
}

void TraceRecorder::stop() {
  listener_.reset();
  timer_.cancel();
  for (auto& [worker, traced] : workers_) {
    const auto sampler = samplers_.find(worker);
    if (sampler == samplers_.end() || !traced.operations) continue;
    traced.records += traced.operations->finish(sampler->second.recorder());
    traced.operations.reset();
    sampler->second.set_traced(false);
  }
  for (const Connection& connection : connections_) ::shutdown(connection.socket.get(), SHUT_WR);
}

}  // namespace hvd
