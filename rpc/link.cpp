#include "rpc/link.h"

#include <absl/synchronization/mutex.h>
#include <fcntl.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/server_posix.h>
#include <sys/socket.h>

#include <array>
#include <deque>

#include "common/error.h"
#include "common/io.h"
#include "common/resource_limits.h"
#include "proto/control.grpc.pb.h"
#include "rpc/grpc_threads.h"
#include "rpc/heartbeat.h"

namespace hvd {
namespace {

// Some distributions build Abseil for debugging. It then keeps a graph of all of gRPC's locks,
// which slows down with every link, and aborts the process on orders of locking that gRPC is known
// to use.
[[maybe_unused]] const bool kLockOrderIsIgnored =
    (absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore), true);

using Completion = std::function<void(bool ok)>;

void* tag(Completion completion) {
  return new Completion(std::move(completion));
}

// gRPC's callback API would not need this thread, but its own threads sleep for 100 ms after each
// idle second.
void start_completion_thread(grpc::CompletionQueue& queue, EventLoop& loop) {
  make_thread([&queue, &loop] {
    void* next = nullptr;
    bool ok = false;
    while (queue.Next(&next, &ok)) {
      const std::unique_ptr<Completion> completion(static_cast<Completion*>(next));
      loop.post([run = std::move(*completion), ok] { run(ok); });
    }
  }).detach();
}

// gRPC refers to the name for as long as a call lasts, so it is never destroyed.
const std::string& control_method() {
  static const auto* const name =
      new std::string(cat('/', pb::Agent::service_full_name(), "/Control"));
  return *name;
}

// A queue serves many links, for as long as the process lives. There are several, because gRPC as
// Debian builds it searches all of a queue's pending operations whenever one completes.
grpc::CompletionQueue& client_queue(EventLoop& loop) {
  constexpr size_t kLinksPerQueue = 512;
  static std::array<grpc::CompletionQueue*, 32> queues{};
  static size_t links = 0;
  grpc::CompletionQueue*& queue = queues[links++ / kLinksPerQueue % queues.size()];
  if (queue != nullptr) return *queue;
  grpc::CompletionQueue* made = nullptr;
  with_grpc_threads([&made] { made = new grpc::CompletionQueue; });
  start_completion_thread(*made, loop);
  queue = made;
  return *queue;
}

// Protobuf reads two messages in a row as one with the fields of both.
grpc::ByteBuffer serialise(const pb::Command& command, const SharedCommand& shared = nullptr) {
  std::vector<grpc::Slice> slices{grpc::Slice(command.SerializeAsString())};
  if (shared) {
    slices.emplace_back(
        const_cast<char*>(shared->data()), shared->size(),
        [](void* owner) { delete static_cast<SharedCommand*>(owner); }, new SharedCommand(shared));
  }
  return {slices.data(), slices.size()};
}

// gRPC allows one write at a time on a stream, and none before the stream is open.
template <typename Message>
class WriteQueue {
 public:
  using Write = std::function<void(const Message&, Completion)>;

  void open(Write write, Callback on_empty) {
    write_ = std::move(write);
    on_empty_ = std::move(on_empty);
    if (!queue_.empty()) write_first();
  }
  void push(Message message) {
    queue_.push_back(std::move(message));
    if (write_ && queue_.size() == 1) write_first();
  }
  // Any message is a sign of life. Heartbeats that piled up behind others would give a process that
  // is falling behind ever more to do.
  void push_heartbeat(const Message& empty) {
    if (queue_.empty()) push(empty);
  }
  [[nodiscard]] size_t size() const { return queue_.size(); }

 private:
  void write_first() {
    write_(queue_.front(), [this](bool ok) {
      if (!ok) return;  // The stream's reader reports the loss.
      queue_.pop_front();
      queue_.empty() ? on_empty_() : write_first();
    });
  }

  Write write_;
  Callback on_empty_;
  std::deque<Message> queue_;
};

// gRPC needs a call's objects until it has completed every operation on them.
template <typename Stream>
struct ServerCall {
  grpc::ServerContext context;
  Stream stream{&context};
  pb::Empty request;
  Callback on_open;
  bool is_open = false;
};
using ControlCall = ServerCall<grpc::ServerAsyncReaderWriter<pb::Event, pb::Command>>;
using OutputCall = ServerCall<grpc::ServerAsyncWriter<pb::Output>>;

// A server lives as long as the process, and serves one link at a time. A request for a call cannot
// be withdrawn, so one that a link has left open serves the next.
class Server {
 public:
  Server() {
    grpc::ServerBuilder builder;
    builder.RegisterService(&service_);
    builder.SetMaxReceiveMessageSize(-1);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (!server_) fail(ErrorKind::system, "cannot start the agent's gRPC server");
  }

  grpc::CompletionQueue& queue() { return *queue_; }

  // Returns the two calls that the launcher will open on that socket.
  std::pair<std::shared_ptr<ControlCall>, std::shared_ptr<OutputCall>> accept(Fd socket) {
    if (renew(control_)) {
      service_.RequestControl(&control_->context, &control_->stream, queue_.get(), queue_.get(),
                              when_open(control_));
    }
    if (renew(output_)) {
      service_.RequestReadOutput(&output_->context, &output_->request, &output_->stream,
                                 queue_.get(), queue_.get(), when_open(output_));
    }
    set_non_blocking(socket.get());
    grpc::AddInsecureChannelFromFd(server_.get(), socket.release());
    return {control_, output_};
  }

 private:
  template <typename Call>
  static bool renew(std::shared_ptr<Call>& call) {
    if (call && !call->is_open) return false;
    call = std::make_shared<Call>();
    return true;
  }

  template <typename Call>
  static void* when_open(const std::shared_ptr<Call>& call) {
    return tag([call](bool) {
      call->is_open = true;
      if (call->on_open) call->on_open();
    });
  }

  pb::Agent::AsyncService service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::shared_ptr<ControlCall> control_;
  std::shared_ptr<OutputCall> output_;
};

Server* idle_server = nullptr;  // That of the last link to close.

}  // namespace

struct AgentLink::State : std::enable_shared_from_this<State> {
  State(EventLoop& loop, Handlers given) : handlers(std::move(given)), heartbeat(loop) {}

  // gRPC needs the calls' objects until it has completed every operation on them.
  void* while_open(Completion completion) {
    return tag([self = shared_from_this(), completion = std::move(completion)](bool ok) {
      if (!self->closed) completion(ok);
    });
  }

  void close() {
    closed = true;
    heartbeat.stop();
    ::shutdown(socket.get(), SHUT_RDWR);
  }

  void fail_link(const std::string& why) {
    const auto self = shared_from_this();
    close();
    handlers.on_lost(why);
  }

  void read_event() {
    control->Read(&event, while_open([this](bool ok) {
      if (!ok) return fail_link("the connection closed");
      heartbeat.on_message();
      if (event.kind_case() != pb::Event::KIND_NOT_SET) handlers.on_event(event);
      if (!closed) read_event();
    }));
  }

  void read_output() {
    if (!output_open) {
      output_wanted = true;
      return;
    }
    outputs->Read(&output, while_open([this](bool ok) {
      if (ok) handlers.on_output(output);
    }));
  }

  void open_streams(const std::shared_ptr<grpc::Channel>& channel, grpc::CompletionQueue& queue) {
    stub = pb::Agent::NewStub(channel);
    // The generated stub would serialise a copy of a shared command for each link.
    control = grpc::TemplatedGenericStub<grpc::ByteBuffer, pb::Event>(channel).PrepareCall(
        &control_context, control_method(), &queue);
    control->StartCall(while_open([this](bool ok) {
      if (!ok) return fail_link("the connection closed");
      const auto write = [this](const grpc::ByteBuffer& command, Completion done) {
        control->Write(command, while_open(std::move(done)));
      };
      commands.open(write, handlers.on_sent);
      read_event();
    }));
    outputs = stub->PrepareAsyncReadOutput(&output_context, pb::Empty(), &queue);
    outputs->StartCall(while_open([this](bool ok) {
      output_open = ok;
      if (output_wanted) read_output();
    }));
  }

  Handlers handlers;
  Heartbeat heartbeat;
  Fd socket;  // A duplicate of the descriptor that gRPC owns, with which we shut it down.
  std::unique_ptr<pb::Agent::Stub> stub;
  grpc::ClientContext control_context;
  grpc::ClientContext output_context;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<grpc::ByteBuffer, pb::Event>> control;
  std::unique_ptr<grpc::ClientAsyncReader<pb::Output>> outputs;
  WriteQueue<grpc::ByteBuffer> commands;
  pb::Event event;
  pb::Output output;
  bool output_open = false;
  bool output_wanted = false;
  bool closed = false;
};

AgentLink::AgentLink(EventLoop& loop, Fd socket, double timeout_seconds, Handlers handlers)
    : state_(std::make_shared<State>(loop, std::move(handlers))) {
  State& state = *state_;
  state.socket.reset(::fcntl(socket.get(), F_DUPFD_CLOEXEC, 0));
  if (!state.socket) fail_errno("cannot keep a connection to an agent");
  grpc::CompletionQueue& queue = client_queue(loop);
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // A fixed window bounds the output that waits in our memory, and in front of a heartbeat.
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 256 << 10);
  const auto open = [&] {
    state.open_streams(
        grpc::CreateCustomInsecureChannelFromFd("agent", socket.release(), arguments), queue);
  };
  // The first channel starts the last of the threads that gRPC cannot do without.
  static bool has_threads = false;
  try {
    has_threads ? open() : with_grpc_threads(open);
    has_threads = true;
  } catch (const LimitReached&) {
    state.close();
    throw;
  }
  state.heartbeat.start(
      timeout_seconds, [&state] { state.commands.push_heartbeat(serialise({})); },
      [=, &state] { state.fail_link(cat("it was silent for ", timeout_seconds, " s")); });
}

AgentLink::~AgentLink() {
  state_->close();
}

void AgentLink::send(const pb::Command& command, const SharedCommand& shared) {
  if (!state_->closed) state_->commands.push(serialise(command, shared));
}

void AgentLink::read_output() {
  if (!state_->closed) state_->read_output();
}

struct LauncherLink::State : std::enable_shared_from_this<State> {
  State(EventLoop& loop, Handlers given) : handlers(std::move(given)), heartbeat(loop) {}

  void* while_open(Completion completion) {
    return tag([self = shared_from_this(), completion = std::move(completion)](bool ok) {
      if (!self->closed) completion(ok);
    });
  }

  void fail_link() {
    heartbeat.stop();
    if (!std::exchange(lost, true)) handlers.on_lost();
  }

  void read_command() {
    control->stream.Read(&command, while_open([this](bool ok) {
      if (!ok || lost) return fail_link();
      heartbeat.on_message();
      if (command.kind_case() != pb::Command::KIND_NOT_SET) handlers.on_command(command);
      read_command();
    }));
  }

  void serve(EventLoop& loop, Fd socket) {
    // gRPC says nothing of a launcher that leaves before it has opened a stream.
    hang_up_watch = Watched(loop, Fd(::fcntl(socket.get(), F_DUPFD_CLOEXEC, 0)));
    hang_up_watch.when_hung_up([this] { fail_link(); });
    std::tie(control, output) = server->accept(std::move(socket));
    control->on_open = [this] {
      const auto write = [this](const pb::Event& event, Completion done) {
        control->stream.Write(event, while_open(std::move(done)));
      };
      events.open(write, [] {});
      read_command();
    };
    output->on_open = [this] {
      const auto write = [this](const pb::Output& piece, Completion done) {
        output->stream.Write(piece, while_open(std::move(done)));
      };
      outputs.open(write, handlers.on_output_sent);
    };
  }

  Handlers handlers;
  Heartbeat heartbeat;
  Server* server = nullptr;
  Watched hang_up_watch;
  std::shared_ptr<ControlCall> control;
  std::shared_ptr<OutputCall> output;
  WriteQueue<pb::Event> events;
  WriteQueue<pb::Output> outputs;
  pb::Command command;
  bool lost = false;
  bool closed = false;
};

LauncherLink::LauncherLink(EventLoop& loop, Fd socket, Handlers handlers)
    : state_(std::make_shared<State>(loop, std::move(handlers))) {
  Server*& server = state_->server = std::exchange(idle_server, nullptr);
  if (server == nullptr) {
    with_grpc_threads([&] {
      server = new Server;
      state_->serve(loop, std::move(socket));
    });
    start_completion_thread(server->queue(), loop);
  } else {
    state_->serve(loop, std::move(socket));
  }
  set_timeout(60);  // This timeout holds until the launcher sends its own.
}

LauncherLink::~LauncherLink() {
  state_->closed = true;
  state_->heartbeat.stop();
  state_->control->on_open = state_->output->on_open = nullptr;
  ::shutdown(state_->hang_up_watch.get(), SHUT_RDWR);
  state_->hang_up_watch.close();
  idle_server = state_->server;
}

void LauncherLink::set_timeout(double seconds) {
  const auto send_heartbeat = [this] {
    if (!state_->lost) state_->events.push_heartbeat({});
  };
  state_->heartbeat.start(seconds, send_heartbeat, [this] { state_->fail_link(); });
}

void LauncherLink::send(pb::Event event) {
  if (!state_->lost) state_->events.push(std::move(event));
}

void LauncherLink::send(pb::Output output) {
  if (!state_->lost) state_->outputs.push(std::move(output));
}

size_t LauncherLink::output_backlog() const {
  return state_->lost ? 0 : state_->outputs.size();
}

}  // namespace hvd
