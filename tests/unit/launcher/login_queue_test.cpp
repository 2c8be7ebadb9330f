#include "launcher/hosts/login_queue.h"

#include <algorithm>
#include <deque>

#include "launcher/hosts/remote_command.h"
#include "tests/unit/catch.h"

namespace hvd {
namespace {

constexpr int kMax = LoginQueue::kMaxLogins;

struct Logins {
  explicit Logins(std::chrono::seconds starting_time = std::chrono::hours(1))
      : queue(starting_time) {}

  LoginTurn& add(LoginPurpose purpose, int count = 1) {
    for (int i = 0; i < count; ++i) {
      turns.emplace_back(loop, queue).request(purpose, [this] { ++begun; });
    }
    return turns.back();
  }
  [[nodiscard]] int waiting() const {
    return static_cast<int>(std::ranges::count_if(turns, &LoginTurn::is_waiting));
  }
  void end(int first, int count, LoginResult result) {
    for (int i = first; i < first + count; ++i) turns[i].end(result);
  }

  EventLoop loop;
  LoginQueue queue;
  std::deque<LoginTurn> turns;
  int begun = 0;
};

TEST_CASE("logins beyond the limit wait for one to end, and reconnections go first") {
  Logins logins;
  const LoginTurn& launch = logins.add(LoginPurpose::launch, kMax + 1);
  const LoginTurn& reconnection = logins.add(LoginPurpose::reconnect);
  CHECK(logins.begun == 0);
  CHECK(logins.waiting() == 2);
  logins.end(0, 1, LoginResult::other);
  CHECK(launch.is_waiting());
  CHECK_FALSE(reconnection.is_waiting());
  logins.loop.run_until([&] { return logins.begun == kMax; });
}

TEST_CASE("each dropped login lowers the limit, and successes raise it") {
  Logins logins;
  logins.add(LoginPurpose::launch, 200);
  logins.end(10, kMax - 10, LoginResult::dropped);
  CHECK(logins.waiting() == 200 - kMax);
  logins.end(0, LoginQueue::kSuccessesPerRaise, LoginResult::succeeded);
  CHECK(logins.waiting() == 200 - kMax - LoginQueue::kSuccessesPerRaise - 1);
}

TEST_CASE("some logins go on however many are dropped") {
  Logins logins;
  logins.add(LoginPurpose::launch, 200);
  logins.end(0, 150, LoginResult::dropped);
  CHECK(logins.waiting() == 50 - LoginQueue::kMinStarting);
}

TEST_CASE("one host that drops its logins holds up no others") {
  Logins logins;
  for (int i = 0; i < 100; ++i) logins.add(LoginPurpose::launch).end(LoginResult::dropped);
  logins.add(LoginPurpose::launch, kMax);
  CHECK(logins.waiting() == 0);
}

TEST_CASE("hosts that never answer hold up only logins of their own purpose") {
  Logins logins(std::chrono::seconds(0));
  const LoginTurn& dismissal = logins.add(LoginPurpose::dismiss, kMax + 1);
  const LoginTurn& reconnection = logins.add(LoginPurpose::reconnect);
  logins.loop.run_until([&] { return !reconnection.is_waiting(); });
  CHECK(dismissal.is_waiting());
}

TEST_CASE("another program's status 255 is not taken for that of ssh") {
  const HostError error = diagnose({.via = Via::srun}, {"srun", ExitStatus{255}, "new words\n"});
  CHECK_FALSE(error.retryable);
  CHECK(error.message() == "srun exited with status 255 before an agent answered: new words");
}

TEST_CASE("ssh's own failures are tried again in any words, unless they are known to last") {
  const auto diagnosis = [](int status, const std::string& said) {
    return diagnose({.via = Via::ssh}, {"ssh", ExitStatus{status}, said, true});
  };
  for (const char* said : {"kex_exchange_identification: Connection closed by remote host\n",
                           "Connection closed by UNKNOWN port 65535\n", "new words\n", ""}) {
    CAPTURE(said);
    CHECK(diagnosis(255, said).retryable);
    CHECK(diagnosis(255, said).is_drop);
    CHECK_FALSE(diagnosis(1, said).retryable);
  }
  const std::string behind_jump_host = "\nConnection closed by UNKNOWN port 65535\n";
  const HostError down = diagnosis(255, "connect failed: Connection refused" + behind_jump_host);
  CHECK((down.retryable && !down.is_drop));
  CHECK_FALSE(diagnosis(255, "Permission denied (publickey)." + behind_jump_host).retryable);
}

}  // namespace
}  // namespace hvd
