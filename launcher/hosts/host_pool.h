// The agents of one attempt at a job, from connecting to them to hanging up. Every job gets its
// hosts through add(). A static job and `hvdrun check` then wait() for all of them, and an elastic
// job listens for each. Between attempts, the agents wait in a pool of their own.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "config/job_spec.h"
#include "launcher/hosts/connector.h"
#include "launcher/hosts/dismisser.h"
#include "launcher/hosts/login_queue.h"
#include "launcher/hosts/reconnector.h"
#include "launcher/hosts/snapshot_roster.h"
#include "rpc/link.h"

namespace hvd {

class SyncSender;

class HostPool {
 public:
  struct Listener {
    virtual ~Listener() = default;
    virtual void on_event(int host, const pb::Event& event) = 0;
    virtual void on_output(int host, const pb::Output& output) = 0;
    // Every command to the host so far is on its way.
    virtual void on_sent(int host) = 0;
    virtual void on_lost(int host, const HostError& error) = 0;
  };

  // It hears of its hosts whether or not the pool has a Listener.
  struct BurnInListener {
    virtual ~BurnInListener() = default;
    virtual void on_event(int host, const pb::BurnInEvent& event) = 0;
    virtual void on_gone(int host) = 0;
  };

  // How the agents of a job outlive their connections.
  struct Resumption {
    int epoch = 1;
    double orphan_timeout = 0;
    bool detached = false;
    Dismisser* dismisser = nullptr;  // It gets the agents that are given up on while out of reach.
    Callback on_agents_changed;
    Callback on_superseded;
    std::function<void(const std::string& kind, const std::string& text)> notify;
  };

  // Only Via::node needs `nodes`. A host that has an agent in `idle` needs no login.
  // Without a `roster`, the events about snapshots go to the listener.
  explicit HostPool(EventLoop& loop, NodeServer* nodes = nullptr, HostPool* idle = nullptr,
                    SnapshotRoster* roster = nullptr);
  HostPool(const HostPool&) = delete;
  ~HostPool();

  // Call this first. Without it, a host is lost with its first connection.
  void allow_resuming(const JobSpec& spec, Resumption resumption);
  // The hosts of add() wait for their slots. A wait for them also ends when the place is lost.
  void use_queue(QueuePlace& place) { queue_ = &place; }
  // Takes over the agents of another launcher, as the hosts from 0 on, and runs the loop until each
  // has answered or has failed. Returns their states. Later events wait for replay_held().
  std::vector<std::optional<pb::AgentState>> adopt(const JobSpec& spec,
                                                   const std::vector<AgentAddress>& agents);
  // Handles the event as if the host had just sent it.
  void replay(int host, const pb::Event& event);
  void replay_held();

  // Connects and prepares the hosts of `spec`, which get the numbers from `first` on and replace
  // any hosts that had those. `extras` holds what is wanted beyond the job's own needs.
  void add(int first, JobSpec spec, const pb::Prepare& extras);
  // Begins another attempt on a host whose agent has ended the last one's output.
  void prepare_again(int host, const pb::Prepare& extras);
  // Has the host try to connect to `targets`. There is no answer if the host is lost.
  void probe(int host, const std::vector<int>& targets,
             std::function<void(const pb::Probed&)> done);
  // Runs the loop until every host has answered add() and probe(), or has failed. Without a
  // listener, a host's failure goes into its errors().
  void wait() { wait(false); }
  // The same, but soon after the first failure it throws a LaunchError that has all failures so
  // far.
  void wait_or_throw();
  void listen(Listener& listener) { listener_ = &listener; }
  void listen_for_burn_in(BurnInListener* listener) { burn_in_ = listener; }
  // Whether wait() would return at once.
  [[nodiscard]] bool is_settled() const { return pending_ == 0; }

  [[nodiscard]] int size() const { return static_cast<int>(hosts_.size()); }
  [[nodiscard]] const Host& address(int host) const;
  [[nodiscard]] const pb::Prepared& report(int host) const { return hosts_[host].report; }
  // One whose status is 0 is only a warning.
  [[nodiscard]] const std::vector<HostError>& errors(int host) const { return hosts_[host].errors; }
  // The hosts that could not be reached or have refused, as opposed to those that lack something.
  [[nodiscard]] std::vector<int> unusable_hosts() const;
  // Whether there are such hosts, and other jobs are all that is in the way.
  [[nodiscard]] bool lacks_only_slots() const;
  // Logs the warnings of those hosts.
  void log_warnings(int first, int count) const;
  [[nodiscard]] bool connected(int host) const { return hosts_[host].link != nullptr; }
  // Tells the host's latest agent from all others.
  [[nodiscard]] const std::string& agent_name(int host) const { return hosts_[host].session.name; }
  [[nodiscard]] bool is_local(int host) const { return hosts_[host].local; }
  [[nodiscard]] const ConnectorType& type(int host) const { return hosts_[host].group->type; }
  // The GPUs of each host, with 0 where they were not counted.
  [[nodiscard]] std::vector<int> gpus() const;

  // Returns nothing unless a launcher could get back to the host's agent.
  [[nodiscard]] std::optional<AgentAddress> agent(int host) const;
  // Whether the host's agent has said, or its host has, that it runs no more.
  [[nodiscard]] bool is_gone(int host) const { return hosts_[host].is_gone; }
  [[nodiscard]] bool is_cut_off() const { return reconnector_ && reconnector_->is_cut_off(); }

  // These concern the agents that have had workers, and can outlive their connections.
  void send_to_resumable(const pb::Command& command);
  void set_suspended(bool suspended);
  // Leaves them to another launcher. The pool sends nothing afterwards.
  void release();
  // Whether those within reach have had all their commands.
  [[nodiscard]] bool is_acknowledged() const;

  // These do nothing for a host that is gone.
  void send(int host, const pb::Command& command, const SharedCommand& shared = nullptr);
  void read_output(int host);
  // The host's output up to that number would outlive the launcher.
  void confirm_output(int host, uint64_t number);
  // Does nothing unless the host's agent would carry on the launcher's log.
  void send_batch_log_position(int host, const pb::BatchLogPosition& position);
  // Ranks elsewhere have lost one on this host.
  void suspect(int host);
  void hang_up(int host);
  // Passes the host's agent, which must have no workers, to the idle pool. Without one, hangs up.
  void keep(int host);
  // Has the host's agent write its snapshots. Returns false if it has none.
  bool flush_snapshots(int host);
  // For an idle pool: hangs up on each agent once its snapshots are written.
  void dismiss_all();
  // Treats the host as lost.
  void fail(int host, const HostError& error);
  // Hangs up on all hosts, and gives the connectors' processes a moment to end.
  void close();

 private:
  // The hosts of one add().
  struct Group {
    int first = 0;
    JobSpec spec;
    const ConnectorType& type;
    pb::Prepare extras;
    Environment forwarded;  // The launcher's variables that go to these hosts.
    bool oversubscribed = false;
  };
  // How an agent was reached. It goes with the agent from pool to pool.
  struct Login {
    std::shared_ptr<const Group> group;
    std::shared_ptr<Connector> connector;  // It refers to that group's spec.
    int index = 0;                         // Of the host in that spec.
  };
  struct Entry {
    explicit Entry(EventLoop& loop) : turn(loop), timer(loop) {}

    std::shared_ptr<const Group> group;
    int index = 0;  // Of the host in the group's spec.
    LoginTurn turn;
    Login login;
    std::unique_ptr<AgentLink> link;
    resume::Session session;
    pb::Prepared report;
    std::vector<HostError> errors;
    std::function<void(const pb::Probed&)> on_probed;
    Timer timer;
    bool local = false;
    bool logging_in = false;
    bool prepared = false;
    bool pending = false;  // The host owes an answer to add(), adopt() or probe().
    bool is_gone = false;
    bool has_batch_log = false;
    bool is_dismissed = false;  // Only its snapshots keep the agent.
    std::chrono::steady_clock::time_point suspected;
    std::optional<std::vector<pb::Event>> held;  // From adopt() until replay_held().
  };
  // A link that waits for its agent to take note of the hang-up.
  struct Closing {
    explicit Closing(EventLoop& loop) : deadline(loop) {}

    Login login;
    std::unique_ptr<AgentRequest> carrier;
    std::unique_ptr<AgentLink> link;
    Timer deadline;
    bool is_awaited = false;
  };

  void request_login(int host);
  void begin_login(int host);
  void end_login(int host, LoginResult result);
  void on_connected(int host, AgentSocket agent);
  void make_link(int host, Fd socket);
  AgentLink::Handlers link_handlers(int host);
  void send_prepare(int host);
  void begin_sync(int host, pb::Sync& request);
  void on_sync_event(int host, const pb::SyncEvent& event);
  void await_prepared(int host);
  [[nodiscard]] pb::Command prepare_command(int host) const;
  void on_event(int host, const pb::Event& event);
  void on_snapshot_event(int host, const pb::Event& event);
  void on_link_lost(int host, const std::string& why);
  // idle_agents.cpp.
  // Returns whether the host has got an agent from the idle pool.
  bool take_idle_agent(int host);
  [[nodiscard]] std::optional<int> former_ranks(const Host& host) const;
  [[nodiscard]] bool has_precedence(const Group& group) const;
  void add_singly(const std::vector<int>& hosts, const Group& group);
  void move_agent(int host, HostPool& other, int other_host);
  // host_resumption.cpp.
  // Returns whether the login has to wait, and then begins it later or fails the host.
  bool awaits_former_agents(int host, int count, std::chrono::duration<double> waited);
  [[nodiscard]] AgentAddress address_of_agent(int host) const;
  void add_session(int host, pb::Prepare& prepare) const;
  [[nodiscard]] pb::Terms terms(int host) const;
  void send_terms();
  void on_interrupted(int host, Interruption interruption);
  void close_resumable(int host, std::unique_ptr<AgentLink> link);

  void add_error(int host, HostError error, int status);
  void set_pending(int host, bool pending);
  void wait(bool until_failure);
  void show_pending();
  [[nodiscard]] std::string last_error(int host) const;
  [[nodiscard]] std::vector<std::string> describe_errors(int first, int count, bool fatal) const;

  EventLoop& loop_;
  NodeServer* nodes_;
  HostPool* idle_;
  SnapshotRoster* roster_;
  std::deque<Entry> hosts_;
  std::multimap<std::string, int> kept_;  // In an idle pool: the hosts by their names.
  // In an idle pool: the hosts on which the job has run, by name and port, with their latest ranks.
  std::map<std::pair<std::string, int>, int> former_hosts_;
  int next_slot_ = 0;
  QueuePlace* queue_ = nullptr;
  std::unique_ptr<SyncSender> sync_;
  bool has_started_workers_ = false;
  Listener* listener_ = nullptr;
  BurnInListener* burn_in_ = nullptr;
  std::optional<Resumption> resumption_;
  std::optional<Reconnector> reconnector_;
  std::list<Closing> closing_;
  bool is_suspended_ = false;
  bool is_released_ = false;
  int logins_ = 0;  // The hosts that have a connector, but no agent yet.
  int connected_ = 0;
  int pending_ = 0;
  int first_status_ = 0;  // The exit status for the first fatal problem.
};

}  // namespace hvd
