#include "rpc/connection.h"

#include <absl/synchronization/mutex.h>
#include <fcntl.h>
#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/server_posix.h>
#include <sys/socket.h>

#include <array>
#include <limits>
#include <span>

#include "common/error.h"
#include "common/io.h"
#include "common/resource_limits.h"
#include "proto/control.grpc.pb.h"
#include "rpc/grpc_threads.h"
#include "rpc/write_queue.h"

namespace hvd {
namespace {

// Some distributions build Abseil for debugging. It then keeps a graph of all of gRPC's locks,
// which slows down with every connection, and aborts the process on orders of locking that gRPC is
// known to use.
[[maybe_unused]] const bool kLockOrderIsIgnored =
    (absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore), true);

using Completion = std::function<void(bool ok)>;

void* tag(Completion completion) {
  return new Completion(std::move(completion));
}

// gRPC's callback API would not need this thread, but its own threads sleep for 100 ms after each
// idle second.
void start_completion_thread(grpc::CompletionQueue& queue, EventLoop& loop,
                             std::shared_ptr<void> owner = nullptr) {
  make_thread([&queue, &loop, owner = std::move(owner)] {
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

// One queue serves all connections, for as long as the process lives. The threads of several would
// wake each other to pass on the role of gRPC's poller, at a cost that grows with their number.
grpc::CompletionQueue& client_queue(EventLoop& loop) {
  static grpc::CompletionQueue* const queue = [&loop] {
    grpc::CompletionQueue* made = nullptr;
    with_grpc_threads([&made] { made = new grpc::CompletionQueue; });
    start_completion_thread(*made, loop);
    return made;
  }();
  return *queue;
}

// Returns a pb::Commands. Protobuf reads two messages in a row as one with the fields of both, so a
// shared command follows the other part without being copied.
grpc::ByteBuffer serialise(std::span<SerialisedCommand> commands) {
  using google::protobuf::io::CodedOutputStream;
  constexpr uint32_t kLengthDelimited = 2;
  constexpr uint32_t kTag = pb::Commands::kMessagesFieldNumber << 3 | kLengthDelimited;
  std::vector<grpc::Slice> slices;
  std::string bytes;
  for (SerialisedCommand& command : commands) {
    std::array<uint8_t, 16> header{};
    uint8_t* const length = CodedOutputStream::WriteTagToArray(kTag, header.data());
    bytes.append(header.data(), CodedOutputStream::WriteVarint64ToArray(command.size(), length));
    bytes += command.own;
    if (!command.shared) continue;
    slices.emplace_back(std::exchange(bytes, {}));
    slices.push_back(*command.shared);
  }
  if (!bytes.empty()) slices.emplace_back(bytes);
  return {slices.data(), slices.size()};
}

template <typename Batch, typename Message>
Batch batch_of(std::span<Message> messages) {
  Batch batch;
  for (Message& message : messages) *batch.add_messages() = std::move(message);
  return batch;
}

// The batch that a stream has delivered last.
template <typename Batch>
struct Inbox {
  Batch batch;
  int next = 0;
};

struct ConnectionState : std::enable_shared_from_this<ConnectionState> {
  explicit ConnectionState(EventLoop& own_loop) : loop(own_loop) {}

  // gRPC needs the calls' objects until it has completed every operation on them.
  Completion guard(Completion completion) {
    return [self = shared_from_this(), completion = std::move(completion)](bool ok) {
      if (!self->closed) completion(ok);
    };
  }
  void* while_open(Completion completion) { return tag(guard(std::move(completion))); }

  // Calls back with the next message, or with null at the stream's end. Each message has a callback
  // of the loop to itself, so that no handler can tell how they were batched.
  template <typename Stream, typename Batch, typename Handler>
  void read(Stream& stream, Inbox<Batch>& inbox, Handler handler) {
    Completion hand_over = guard([&inbox, handler](bool ok) {
      if (!ok || inbox.batch.messages().empty()) return handler(nullptr);
      // The handler may begin the next read, which replaces the batch.
      const auto message = std::move(*inbox.batch.mutable_messages(inbox.next++));
      handler(&message);
    });
    if (inbox.next < inbox.batch.messages_size()) {
      return loop.post(std::bind_front(std::move(hand_over), true));
    }
    inbox = {};
    stream.Read(&inbox.batch, tag(std::move(hand_over)));
  }

  EventLoop& loop;
  bool closed = false;
};

// Each connection has a server of its own, so that no call of an old one can pass for a new one's.
struct Server {
  Server() {
    // gRPC would otherwise stop its threads along with the last server.
    [[maybe_unused]] static const bool is_held = (grpc_init(), true);
    grpc::ServerBuilder builder;
    builder.RegisterService(&service);
    builder.SetMaxReceiveMessageSize(-1);
    queue = builder.AddCompletionQueue();
    server = builder.BuildAndStart();
    if (!server) fail(ErrorKind::system, "cannot start the agent's gRPC server");
  }

  pb::Agent::AsyncService service;
  std::unique_ptr<grpc::ServerCompletionQueue> queue;
  std::unique_ptr<grpc::Server> server;
};

// Shutting down blocks until the loop has let go of the calls.
void shut_down_in_background(const std::shared_ptr<Server>& server) {
  try {
    make_thread(
        [server] {
          server->server->Shutdown(std::chrono::system_clock::now());
          server->queue->Shutdown();
        },
        std::chrono::seconds(0))
        .detach();
  } catch (const LimitReached&) {
    return;  // The server stays idle, held by its completion thread.
  }
}

}  // namespace

SharedCommand share_command(const pb::Command& command) {
  return std::make_shared<const grpc::Slice>(command.SerializeAsString());
}

size_t SerialisedCommand::size() const {
  return own.size() + (shared ? shared->size() : 0);
}

struct AgentConnection::State : ConnectionState {
  State(EventLoop& own_loop, Handlers given)
      : ConnectionState(own_loop), handlers(std::move(given)), commands(loop) {}

  void close() {
    closed = true;
    commands.close();
    ::shutdown(socket.get(), SHUT_RDWR);
  }

  void report_closed() {
    close();
    handlers.on_closed();
  }

  void read_event() {
    read(*control, events, [this](const pb::Event* event) {
      if (event == nullptr) return report_closed();
      handlers.on_event(*event);
      if (!closed) read_event();
    });
  }

  void read_output() {
    if (!output_open) {
      output_wanted = true;
      return;
    }
    read(*output, outputs, [this](const pb::Output* piece) {
      if (piece != nullptr) handlers.on_output(*piece);
    });
  }

  void open_streams(const std::shared_ptr<grpc::Channel>& channel, grpc::CompletionQueue& queue) {
    stub = pb::Agent::NewStub(channel);
    // The generated stub would serialise a copy of a shared command for each connection.
    control = grpc::TemplatedGenericStub<grpc::ByteBuffer, pb::Events>(channel).PrepareCall(
        &control_context, control_method(), &queue);
    control->StartCall(while_open([this](bool ok) {
      if (!ok) return report_closed();
      const auto write = [this](std::span<SerialisedCommand> batch, Completion done) {
        control->Write(serialise(batch), while_open(std::move(done)));
      };
      commands.open(write, handlers.on_sent);
      read_event();
    }));
    output = stub->PrepareAsyncReadOutput(&output_context, pb::Empty(), &queue);
    output->StartCall(while_open([this](bool ok) {
      output_open = ok;
      if (output_wanted) read_output();
    }));
  }

  Handlers handlers;
  Fd socket;  // A duplicate of the descriptor that gRPC owns, with which we shut it down.
  std::unique_ptr<pb::Agent::Stub> stub;
  grpc::ClientContext control_context;
  grpc::ClientContext output_context;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<grpc::ByteBuffer, pb::Events>> control;
  std::unique_ptr<grpc::ClientAsyncReader<pb::Outputs>> output;
  WriteQueue<SerialisedCommand> commands;
  Inbox<pb::Events> events;
  Inbox<pb::Outputs> outputs;
  bool output_open = false;
  bool output_wanted = false;
};

AgentConnection::AgentConnection(EventLoop& loop, Fd socket, Handlers handlers)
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
  // The link has its own heartbeats, and gRPC would set a timer anew at each read.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, std::numeric_limits<int>::max());
  // These features would cost memory and time for each of thousands of hosts.
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  arguments.SetInt(GRPC_ARG_MINIMAL_STACK, 1);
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
}

AgentConnection::~AgentConnection() {
  state_->close();
}

void AgentConnection::send(SerialisedCommand command) {
  const size_t bytes = command.size();
  if (!state_->closed) state_->commands.push(std::move(command), bytes);
}

void AgentConnection::flush() {
  if (!state_->closed) state_->commands.flush();
}

size_t AgentConnection::queued_commands() const {
  return state_->commands.size();
}

void AgentConnection::read_output() {
  if (!state_->closed) state_->read_output();
}

struct LauncherConnection::State : ConnectionState {
  State(EventLoop& own_loop, Handlers given)
      : ConnectionState(own_loop), handlers(std::move(given)), events(loop), outputs(loop) {}

  void close() {
    if (std::exchange(closed, true)) return;
    events.close();
    outputs.close();
    ::shutdown(hang_up_watch.get(), SHUT_RDWR);
    hang_up_watch.close();
  }

  void report_closed() {
    const auto self = shared_from_this();
    close();
    handlers.on_closed();
  }

  void read_command() {
    read(control, commands, [this](const pb::Command* command) {
      if (command == nullptr) return report_closed();
      handlers.on_command(*command);
      if (!closed) read_command();
    });
  }

  void serve(Fd socket) {
    // gRPC says nothing of a launcher that leaves before it has opened a stream.
    hang_up_watch = Watched(loop, Fd(::fcntl(socket.get(), F_DUPFD_CLOEXEC, 0)));
    hang_up_watch.when_hung_up([this] { report_closed(); });
    server = std::make_shared<Server>();
    grpc::ServerCompletionQueue* const queue = server->queue.get();
    server->service.RequestControl(
        &control_context, &control, queue, queue, while_open([this](bool) {
          const auto write = [this](std::span<pb::Event> batch, Completion done) {
            control.Write(batch_of<pb::Events>(batch), while_open(std::move(done)));
          };
          events.open(write, [] {});
          read_command();
        }));
    server->service.RequestReadOutput(
        &output_context, &output_request, &output, queue, queue, while_open([this](bool) {
          const auto write = [this](std::span<pb::Output> batch, Completion done) {
            output.Write(batch_of<pb::Outputs>(batch), while_open(std::move(done)));
          };
          outputs.open(write, handlers.on_output_sent);
        }));
    grpc::AddInsecureChannelFromFd(server->server.get(), socket.release());
  }

  Handlers handlers;
  std::shared_ptr<Server> server;
  Watched hang_up_watch;
  grpc::ServerContext control_context;
  grpc::ServerContext output_context;
  grpc::ServerAsyncReaderWriter<pb::Events, pb::Commands> control{&control_context};
  grpc::ServerAsyncWriter<pb::Outputs> output{&output_context};
  pb::Empty output_request;
  WriteQueue<pb::Event> events;
  WriteQueue<pb::Output> outputs;
  Inbox<pb::Commands> commands;
};

LauncherConnection::LauncherConnection(EventLoop& loop, Fd socket, Handlers handlers)
    : state_(std::make_shared<State>(loop, std::move(handlers))) {
  const auto serve = [&] { state_->serve(std::move(socket)); };
  // The first server starts the threads that gRPC cannot do without.
  static bool has_threads = false;
  try {
    has_threads ? serve() : with_grpc_threads(serve);
    has_threads = true;
    start_completion_thread(*state_->server->queue, loop, state_->server);
  } catch (const LimitReached&) {
    // The socket stays open, because the launcher quotes what the agent has written by its end.
    state_->closed = true;
    state_->hang_up_watch.close();
    throw;
  }
}

LauncherConnection::~LauncherConnection() {
  state_->close();
  shut_down_in_background(state_->server);
}

void LauncherConnection::send(pb::Event event) {
  const size_t bytes = event.ByteSizeLong();
  if (!state_->closed) state_->events.push(std::move(event), bytes);
}

void LauncherConnection::send(pb::Output output) {
  const size_t bytes = output.ByteSizeLong();
  if (!state_->closed) state_->outputs.push(std::move(output), bytes);
}

size_t LauncherConnection::queued_events() const {
  return state_->events.size();
}

size_t LauncherConnection::queued_outputs() const {
  return state_->outputs.size();
}

}  // namespace hvd
