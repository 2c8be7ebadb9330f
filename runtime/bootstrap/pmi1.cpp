// PMI-1 is lines of key=value words on an inherited socket. Its store has put, barrier and get.
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "common/error.h"
#include "runtime/base/clock.h"
#include "runtime/bootstrap/bootstrap.h"

namespace hvd {
namespace {

// Returns the value of `key` in a reply, or "".
std::string field(const std::string& line, std::string_view key) {
  const size_t at = cat(' ', line).find(cat(' ', key, '='));
  if (at == std::string::npos) return {};
  const size_t begin = at + key.size() + 1;
  return line.substr(begin, line.find(' ', begin) - begin);
}

std::string from_hex(std::string_view text) {
  std::string bytes(text.size() / 2, '\0');
  for (size_t i = 0; i < bytes.size(); ++i) {
    unsigned value = 0;
    std::from_chars(&text[2 * i], &text[2 * i] + 2, value, 16);
    bytes[i] = static_cast<char>(value);
  }
  return bytes;
}

// A process has one client. It must not close the socket, which an MPI library may use too.
class Pmi1 {
 public:
  static Pmi1& instance() {
    static Pmi1* const pmi = new Pmi1;
    return *pmi;
  }

  std::vector<std::string> exchange(int rank, int size, const std::string& mine,
                                    const CancelCheck& check_cancel) {
    if (store_.empty()) greet(check_cancel);
    const auto key = [round = rounds_++](int owner, int part) {
      return cat(" key=hvdrun-", round, '-', owner, '-', part);
    };
    // Values are short, so ours go in parts. The first letter says whether more follow.
    const std::string text = to_hex(mine);
    int part = 0;
    for (size_t at = 0; at == 0 || at < text.size(); at += part_length_) {
      ask(cat("cmd=put", store_, key(rank, part++), " value=",
              at + part_length_ < text.size() ? 'M' : 'L', text.substr(at, part_length_)),
          check_cancel);
    }
    ask("cmd=barrier_in", check_cancel);

    std::vector<std::string> all(size);
    for (int owner = 0; owner < size; ++owner) {
      std::string value = "M";
      for (part = 0; value.starts_with('M'); ++part) {
        value = field(ask(cat("cmd=get", store_, key(owner, part)), check_cancel), "value");
        if (value.empty())
          fail(ErrorKind::system, "the launcher has lost the address of rank ", owner);
        all[owner] += from_hex(value.substr(1));
      }
    }
    return all;
  }

 private:
  Pmi1() : fd_(required_number("PMI_FD")), inode_(socket_inode()) {
    if (inode_ == 0) {
      fail(ErrorKind::invalid_argument, "PMI_FD=", fd_,
           " is not open in this process, so it cannot find the other ranks. A wrapper or "
           "subprocess call between mpirun and here has closed it");
    }
  }

  [[nodiscard]] ino_t socket_inode() const {
    struct stat status{};
    return ::fstat(fd_, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
  }

  void greet(const CancelCheck& check_cancel) {
    ask("cmd=init pmi_version=1 pmi_subversion=1", check_cancel);
    std::atexit([] { instance().finalize(); });
    const std::string longest = field(ask("cmd=get_maxes", check_cancel), "vallen_max");
    part_length_ =
        (std::clamp<size_t>(std::strtoul(longest.c_str(), nullptr, 10), 64, 512) - 4) / 2 * 2;
    store_ = " kvsname=" + field(ask("cmd=get_my_kvsname", check_cancel), "kvsname");
  }

  // mpirun takes an exit without this for a crash, and kills the ranks that are still saving.
  void finalize() noexcept {
    if (::getpid() != pid_ || socket_inode() != inode_) return;
    const Time deadline = Clock::now() + std::chrono::seconds(2);
    try {
      ask("cmd=finalize", [&] {
        if (Clock::now() > deadline) fail(ErrorKind::system, "no answer");
      });
    } catch (const std::exception&) {
      // Nobody is left to tell.
      return;
    }
  }

  std::string ask(const std::string& request, const CancelCheck& check_cancel) {
    if (std::exchange(in_request_, true)) {
      fail(ErrorKind::aborted, "an earlier init() was abandoned, so this process cannot rejoin");
    }
    const std::string line = request + '\n';
    if (::send(fd_, line.data(), line.size(), MSG_NOSIGNAL) != std::ssize(line)) {
      fail_errno("cannot write to the launcher's PMI socket");
    }
    std::string reply;
    while (!reply.ends_with('\n')) {
      pollfd entry{fd_, POLLIN, 0};
      while (::poll(&entry, 1, kCancelCheckInterval.count()) <= 0) check_cancel();
      char bytes[2048];
      const ssize_t count = ::read(fd_, bytes, sizeof bytes);
      if (count <= 0) fail(ErrorKind::aborted, "the launcher has closed its PMI socket");
      reply.append(bytes, count);
    }
    in_request_ = false;
    reply.pop_back();
    if (const std::string code = field(reply, "rc"); !code.empty() && code != "0") {
      fail(ErrorKind::system, "the launcher refused PMI's ", field(request, "cmd"), ": ", reply);
    }
    return reply;
  }

  int fd_;
  ino_t inode_;
  pid_t pid_ = ::getpid();
  std::string store_;
  size_t part_length_ = 0;
  uint64_t rounds_ = 0;
  bool in_request_ = false;
};

}  // namespace

BootstrapAllgather pmi1_allgather() {
  const int rank = required_number("PMI_RANK");
  const int size = required_number("PMI_SIZE");
  return {"PMI", rank, size,
          [rank, size](const std::string& mine, const CancelCheck& check_cancel) {
            return Pmi1::instance().exchange(rank, size, mine, check_cancel);
          }};
}

}  // namespace hvd
