// The agents of one launch, from reaching them to hanging up. Its waiting members run the event
// loop, so a launch reads as the sequence of steps that it is.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/event_loop.h"
#include "config/job_spec.h"
#include "launcher/hosts/connector.h"
#include "rpc/link.h"

namespace hvd {

// Hosts are indices into the job's, or the numbers under which they were recruited.
class HostPool {
 public:
  // What a running job hears of its agents.
  struct Listener {
    virtual ~Listener() = default;
    virtual void on_event(int host, const pb::Event& event) = 0;
    virtual void on_output(int host, const pb::Output& output) = 0;
    virtual void on_sent(int host) = 0;
    virtual void on_lost(int host, const std::string& why) = 0;
  };

  enum class OnProblem { refuse, record };

  // With `refuse`, a host's problem is thrown as a LaunchError. With `record`, its report has it.
  HostPool(EventLoop& loop, const JobSpec& spec, OnProblem on_problem);

  // Reaches and prepares every host. `extras` holds what is wanted beyond the job's own needs.
  void prepare(const pb::Prepare& extras);
  // The same for the one host of `spec`, without waiting: the listener hears of its Prepared event
  // or of its loss. It takes the place of any host that had this number. Beyond kFanOut logins,
  // it waits for its turn.
  void recruit(int host, JobSpec spec, const pb::Prepare& extras);
  // Has each host try to connect to its `targets`.
  std::vector<pb::Probed> probe(const std::vector<std::vector<int>>& targets);
  // The same for one host, without waiting: the listener hears of its Probed event or of its loss.
  void begin_probe(int host, const std::vector<int>& targets);

  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] const pb::Prepared& report(int host) const { return members_[host].report; }
  [[nodiscard]] bool connected(int host) const { return members_[host].link != nullptr; }
  // Changes whenever the host is reached anew.
  [[nodiscard]] int link_number(int host) const { return members_[host].links; }
  [[nodiscard]] const Host& address(int host) const;
  [[nodiscard]] bool is_local(int host) const { return members_[host].local; }
  // By host, with 0 where they were not counted.
  [[nodiscard]] std::vector<int> gpus() const;

  void listen(Listener& listener) { listener_ = &listener; }
  // These do nothing for a host that is gone.
  void send(int host, const pb::Command& command, const SharedCommand& shared = nullptr);
  void read_output(int host);
  void hang_up(int host);
  // Hangs up on all, and gives the processes that reached them a moment to end.
  void close();

 private:
  struct Recruit {
    Recruit(EventLoop& loop, JobSpec own, pb::Prepare wanted)
        : spec(std::move(own)), extras(std::move(wanted)), timer(loop) {}

    JobSpec spec;
    pb::Prepare extras;
    std::unique_ptr<Connector> connector;
    Timer timer;
    bool logging_in = false;
    bool prepared = false;
  };
  struct Member {
    std::unique_ptr<Recruit> recruit;
    std::unique_ptr<AgentLink> link;
    int links = 0;
    pb::Prepared report;
    pb::Probed probed;
    bool awaited = false;
    bool local = false;
  };

  // Reaches the hosts of `spec`, which are ours from `first` on.
  std::unique_ptr<Connector> connect(const JobSpec& spec, int first, const pb::Prepare& extras);
  void begin_login(int host);
  void end_login(Recruit& recruit);
  void begin_waiting_logins();
  void give_up_recruit(int host, const std::string& why);
  void reached(int host, Fd socket, pb::Prepare request);
  void on_event(int host, const pb::Event& event);
  void lose(int host, const std::string& why);
  void obstruct(int host, const HostError& obstacle);
  void expect(int host);
  void settle(int host);
  void await_all();
  void show_awaited(std::chrono::seconds waited);
  [[nodiscard]] std::vector<std::string> problems(bool fatal) const;

  EventLoop& loop_;
  const JobSpec& spec_;
  OnProblem on_problem_;
  std::vector<Member> members_;
  std::unique_ptr<Connector> connector_;
  Listener* listener_ = nullptr;
  std::deque<int> waiting_recruits_;
  Timer next_login_;
  Timer reminder_;
  Timer deadline_;
  int logins_ = 0;  // Of recruits.
  int connected_ = 0;
  int awaited_ = 0;
  int first_status_ = 0;  // Of the first fatal problem.
  bool out_of_time_ = false;
};

// "text; fix".
std::string with_fix(const std::string& text, const std::string& fix);

}  // namespace hvd
