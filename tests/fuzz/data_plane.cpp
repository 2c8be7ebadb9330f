// What ranks read from each other and from whatever started them. All of it arrives on socket pairs
// or from memory: no address in an input is ever dialled.
#include <poll.h>

#include <algorithm>
#include <cstdlib>

#include "common/io.h"
#include "common/process.h"
#include "common/random.h"
#include "common/strings.h"
#include "common/wire.h"
#include "runtime/base/settings.h"
#include "runtime/bootstrap/bootstrap.h"
#include "runtime/collectives/message_runs.h"
#include "runtime/engine/negotiation/matcher.h"
#include "runtime/transport/failure/notice_tree.h"
#include "runtime/transport/shm/unix_link.h"
#include "tests/fuzz/harness.h"

namespace hvd::fuzz {
namespace {

const std::string kSecret(frames::kSecretBytes, 's');

Reactor& reactor() {
  static Reactor instance;
  return instance;
}

std::vector<std::string> messages_in(std::string_view bytes) {
  std::vector<std::string> messages;
  for (WireReader in(bytes); !in.done();) messages.emplace_back(in.bytes());
  return messages;
}

// The input is XORed into the four messages on their way. Any change must end the handshake.
void handshake(const std::string& noise) {
  size_t used = 0;
  bool changed = false;
  const auto carry = [&](std::string message) {
    for (size_t i = 0; i < message.size() && used < noise.size(); ++i, ++used) {
      message[i] = static_cast<char>(message[i] ^ noise[used]);
      changed = changed || noise[used] != 0;
    }
    return message;
  };
  Handshake client(kSecret, 7, 1);
  Handshake server(kSecret, 7, 1);
  const LinkRequest request{{noise.size(), LinkPurpose::data, 2, 1}};
  const auto asked =
      client.request(carry(server.server_hello(carry(client.client_hello()))), request);
  const auto admitted = asked ? server.read_request(carry(*asked)) : std::nullopt;
  require(changed ? !admitted : admitted && admitted->link == request.link,
          changed ? "a forgery passes" : "a peer does not");
  if (!admitted) return;
  const bool is_answered = client.read_reply(carry(server.reply({}))).has_value();
  require(is_answered != changed, changed ? "a forged reply passes" : "a reply does not");
}

// One end of a link, which sends bytes that can be told from their positions.
struct StreamEnd {
  static constexpr RecordLimits kLimits{64, 256, 5};
  static char byte_at(uint64_t position) { return static_cast<char>(position * 131 % 251); }

  void write(size_t count) {
    std::string text;
    while (text.size() < count) text += byte_at(stream.position().sent + text.size());
    const iovec all{text.data(), text.size()};
    if (IoCursor from({&all, 1}); count > 0 && stream.has_window()) stream.write(from);
    flush();
  }

  void flush() {
    for (auto bytes = stream.unsent(); !bytes.empty(); bytes = stream.unsent()) {
      wire.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
      stream.mark_sent(bytes.size());
    }
  }

  // Takes up to `count` of the other end's bytes off the wire, and consumes up to `wanted`.
  void read(std::string& incoming, size_t count, size_t wanted) {
    std::string text(wanted, '\0');
    const std::array<iovec, 2> halves{
        {{text.data(), wanted / 2}, {&text[wanted / 2], wanted - wanted / 2}}};
    IoCursor to(halves);
    for (stream.read(to); !is_broken; stream.read(to)) {
      if (stream.next() != RecordStream::Next::incomplete) {
        is_broken = !stream.open(to);
        continue;
      }
      const std::span<std::byte> room = stream.room();
      const size_t bytes =
          incoming.copy(reinterpret_cast<char*>(room.data()), std::min(count, room.size()));
      stream.mark_arrived(bytes);
      incoming.erase(0, bytes);
      count -= bytes;
      if (bytes == 0) break;
    }
    for (size_t i = 0; i < to.taken(); ++i) {
      require(text[i] == byte_at(consumed++), "a wrong byte is delivered");
    }
    require(stream.position().received - consumed < kLimits.window_bytes + kLimits.payload_bytes,
            "more than a window is read ahead");
    flush();
  }

  RecordPool pool{RecordStream::buffer_bytes(kLimits)};
  RecordStream stream{kLimits, pool};
  std::string wire;  // What it has sent, and the other end has not read.
  uint64_t consumed = 0;
  bool is_broken = false;
};

// Each three bytes of the input are a step of a link's two ends, or of the network between them.
// Whatever the network does, one more connection must deliver all that was sent and nothing else.
void records(const std::string& script) {
  std::array<StreamEnd, 2> ends;
  int connections = 0;
  const auto connect = [&](bool encrypt) {
    const std::array positions{ends[0].stream.position(), ends[1].stream.position()};
    ++connections;
    for (int i = 0; i < 2; ++i) {
      const ConnectionKeys keys{cat(connections, ' ', i), cat(connections, ' ', 1 - i), encrypt};
      require(ends[i].stream.resume(keys, positions[1 - i]), "a stream cannot be resumed");
      ends[i].wire.clear();
      ends[i].is_broken = false;
      ends[i].flush();
    }
  };
  connect(script.size() % 2 == 0);
  for (size_t i = 0; i + 3 <= std::min<size_t>(script.size(), 600); i += 3) {
    const auto step = static_cast<uint8_t>(script[i]);
    const size_t a = static_cast<uint8_t>(script[i + 1]), b = static_cast<uint8_t>(script[i + 2]);
    StreamEnd& end = ends[step % 2];
    std::string& incoming = ends[1 - step % 2].wire;
    const size_t at = std::min(a, incoming.size());
    switch (step / 2 % 8) {
      case 0:
        end.write(a);
        break;
      case 1:
        end.read(incoming, a, b);
        break;
      case 2:
        incoming.erase(at, b);
        break;
      case 3:
        incoming.insert(at, incoming.substr(at, b));
        break;
      case 4:
        incoming.insert(at, script.substr(i + 3, b));
        break;
      case 5:
        incoming.insert(at, end.wire.substr(0, b));
        break;
      case 6:
        if (at < incoming.size()) incoming[at] = static_cast<char>(incoming[at] ^ b);
        break;
      default:
        connect(a % 2 == 0);
    }
  }
  connect(true);
  for (const int i : {0, 1, 0}) ends[i].read(ends[1 - i].wire, SIZE_MAX, 1000);
  for (const int i : {0, 1}) {
    require(ends[i].consumed == ends[1 - i].stream.position().sent, "a byte is lost");
    require(ends[i].stream.has_window(), "a window stays shut");
  }
}

// Each message is a member's number and its request.
void requests(const std::string& bytes) {
  constexpr int kMembers = 3;
  Matcher matcher(kMembers, [](int group_rank) { return cat("rank ", group_rank); });
  std::vector<Match> matches;
  for (WireReader in(bytes); !in.done();) {
    const int group_rank = in.index() % kMembers;
    const std::string_view encoded = in.bytes();
    std::string once;
    std::string twice;
    Request::decode(encoded).encode(once);
    surely("a request cannot be read back", [&] { Request::decode(once).encode(twice); });
    require(once == twice, "a request changes when it is read and written");
    matcher.receive(group_rank, encoded, Time(), matches);
  }
  for (const Match& match : matches) {
    require(match.submitted.at(match.last_group_rank), "a match lacks its last member");
  }
  for (const Unmatched& waiting : matcher.unmatched_before(Time())) {
    require(!waiting.missing.empty(), "an operation waits for nobody");
  }
}

// What five members say in a round of negotiation.
void round(const std::string& bytes) {
  constexpr size_t kMembers = 5;
  constexpr size_t kLongest = 16;
  const auto each_of = [](const MessageRuns& runs) {
    std::vector<std::string_view> messages;
    for (const auto& [begin, length, count] : runs.runs()) {
      require(count <= kMembers && length <= kLongest, "a run is over its limits");
      messages.insert(messages.end(), count, runs.texts().substr(begin, length));
    }
    return messages;
  };
  MessageRuns runs;
  runs.append_encoded(bytes, kMembers, kLongest);
  require(each_of(runs).size() == kMembers, "the number of members has changed");
  std::string encoded;
  runs.encode(kMembers, encoded);
  MessageRuns again;
  surely("a round cannot be read back", [&] { again.append_encoded(encoded, kMembers, kLongest); });
  require(each_of(again) == each_of(runs), "a round changes as it is passed on");
}

std::string read_to_end(const Fd& socket) {
  std::string bytes;
  for (;;) {
    pollfd readable{socket.get(), POLLIN, 0};
    const int ready = ::poll(&readable, 1, 20'000);
    if (ready < 0) continue;  // libFuzzer's alarm.
    require(ready == 1, "a link that has ended stays open");
    const std::string more = read_some(socket.get()).value();
    if (more.empty()) return bytes;
    bytes += more;
  }
}

struct Received {
  std::vector<std::string> notices;
  std::string passed_on;
  int error = 0;
};

// One neighbour sends `bytes` and hangs up, and another listens.
Received receive(const std::string& bytes) {
  Received received;
  auto [source, from_source] = make_socket_pair(SOCK_STREAM | SOCK_NONBLOCK);
  auto [other, to_other] = make_socket_pair(SOCK_STREAM | SOCK_NONBLOCK);
  const auto note = [&](const auto&... parts) {
    if (received.error == 0) received.notices.push_back(cat(parts...));
    return received.error == 0;
  };
  {
    NoticeTree tree(reactor(), {[&](uint64_t round) { return note(round); },
                                [&](const AbortNotice& e) {
                                  return note(e.last_good_sequence, ' ', e.failed_rank, ' ',
                                              e.cut_off_from, e.orderly ? " orderly " : " ",
                                              e.reason);
                                },
                                [&](int, int error) {
                                  received.error = error;
                                  return AbortNotice();
                                }});
    tree.add_neighbour(
        1, std::make_unique<UnixLink>(Descriptor(to_other.release(), "link"), reactor()));
    tree.add_neighbour(
        2, std::make_unique<UnixLink>(Descriptor(from_source.release(), "link"), reactor()));
    tree.listen();
    write_all(source.get(), bytes);
    ::shutdown(source.get(), SHUT_WR);
    require(read_to_end(source).empty(), "a notice goes back to its source");
  }
  received.passed_on = read_to_end(other);
  return received;
}

void notices(const std::string& bytes) {
  // More notices than this could fill the listening neighbour's socket.
  const Received first = receive(bytes.substr(0, 512));
  require(receive(first.passed_on).notices == first.notices, "a notice changes as it is passed on");
  if (first.error == EPROTO) fail(ErrorKind::system, "a notice is malformed");
}

std::unique_ptr<Bootstrap> bootstrap_by(int rank, int size, BootstrapAllgather::Exchange exchange) {
  return allgather_bootstrap({"the input", rank, size, std::move(exchange)}, std::chrono::hours(1));
}

// The messages are an assignment's frame, then each rank's part of one exchange after another.
void peer_table(const std::string& bytes) {
  const std::vector<std::string> messages = messages_in(bytes);
  frames::Decoder decoder;
  if (!messages.empty()) decoder.feed(with_length(messages[0]));
  std::optional<frames::Frame> frame = decoder.next();
  auto* assignment = frame ? std::get_if<frames::Assignment>(&*frame) : nullptr;
  if (assignment == nullptr) fail(ErrorKind::system, "there is no assignment");
  assignment->first_port = assignment->last_port = 0;
  // Our socket's name comes from it, and another fuzzer may be running.
  assignment->secret = random_bytes(assignment->secret.size());

  size_t next = 1;
  const auto exchange = [&](const std::string& mine, const CancelCheck&) {
    // Every rank is on our kernel and network stack, so that we listen only on loopback.
    std::string place;
    if (WireReader in(mine); next == 1) WireWriter(place).bytes(in.bytes()).bytes(in.bytes());
    std::vector<std::string> all;
    while (all.size() < assignment->host_of_rank.size() && next < messages.size()) {
      all.push_back(place + messages[next++]);
    }
    return all;
  };
  const int size = std::max<int>(1, std::ssize(assignment->host_of_rank));
  Acceptor acceptor(reactor(), Handshake(kSecret, 0, 0));
  const PeerTable formed =
      discover_peers(*assignment, Settings(), *bootstrap_by(0, size, exchange), acceptor, [] {});
  require(std::ssize(formed.by_rank) == size && formed.rank < size, "a rank has no address");
  for (const PeerAddress& peer : formed.by_rank) require(peer.node < size, "too many nodes");
}

// What the three ranks of another launcher's job say when they join.
void bootstrap(const std::string& bytes) {
  const auto exchange = [&](const std::string&, const CancelCheck&) { return messages_in(bytes); };
  const frames::Assignment mine = bootstrap_by(1, 3, exchange)->join([] {});
  require(mine.host_of_rank.size() == 3, "the job's size has changed");
  require(mine.local_rank < mine.local_size && mine.cross_rank < mine.cross_size, "a bad place");
}

// mpirun's end of a PMI-1 socket. It keeps lines apart, so all replies can wait there in advance.
class Mpirun {
 public:
  Mpirun() {
    std::tie(ours_, theirs_) = make_socket_pair(SOCK_SEQPACKET | SOCK_NONBLOCK);
    ::setenv("PMI_FD", cat(theirs_.get()).c_str(), 1);
    ::setenv("PMI_RANK", "0", 1);
    ::setenv("PMI_SIZE", "2", 1);
    // A process greets only once.
    surely("greeting", [&] { exchange("\nvallen_max=64\nkvsname=k\n\n\nvalue=L\nvalue=L"); });
  }

  std::vector<std::string> exchange(const std::string& text) {
    for (const Fd* end : {&ours_, &theirs_}) {
      while (read_some(end->get())) {
      }
    }
    // The empty replies after the input's end any exchange, and answer the process's leave notice.
    std::vector<std::string> replies = split(text, '\n');
    replies.resize(std::min<size_t>(replies.size(), 32));
    replies.resize(replies.size() + 4);
    for (const std::string& reply : replies) write_all(ours_.get(), reply.substr(0, 1024) + '\n');
    return pmi1_allgather().exchange("mine", [] { found("it waits for more than it was sent"); });
  }

 private:
  Fd ours_;
  Fd theirs_;
};

void pmi(const std::string& text) {
  static Mpirun mpirun;
  require(mpirun.exchange(text).size() == 2, "a rank is missing");
}

// NAME=value lines, of which only the runtime's own are set.
void settings(const std::string& text) {
  std::vector<std::string> names;
  for (const auto& [name, value] : parse_environment(split(up_to_nul(text), '\n'))) {
    if (!name.starts_with("HOROVOD_") && !name.starts_with("HVDRUN_")) continue;
    ::setenv(name.c_str(), value.c_str(), 1);
    names.push_back(name);
  }
  std::optional<Settings> read;
  std::string refusal;
  try {
    read = Settings::from_environment();
  } catch (const Error& error) {
    refusal = error.what();
  }
  for (const std::string& name : names) ::unsetenv(name.c_str());
  if (!read) fail(ErrorKind::invalid_argument, refusal);
  for (const Duration time :
       {read->failure_timeout, read->start_timeout, read->stall_warning, read->stall_shutdown}) {
    require(time >= Duration::zero() && time < kNever - Clock::now(), "a deadline overflows");
  }
}

}  // namespace

Forms forms() {
  return {{"settings", settings},   {"handshake", handshake},
          {"requests", requests},   {"round", round},
          {"notices", notices},     {"peer_table", peer_table},
          {"bootstrap", bootstrap}, {"pmi", pmi},
          {"records", records}};
}

}  // namespace hvd::fuzz
