#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "runtime/engine/engine.h"
#include "runtime/engine/messaging/message_stream.h"
#include "runtime/engine/negotiation/stall.h"
#include "runtime/transport/message_links.h"

namespace hvd {

// Runs a rank's sends and receives in host memory, for all its process sets. They take part in no
// round, so they neither wait for collectives nor hold them up.
//
// A caller that waits moves the bytes itself for as long as they flow. One thread, which starts
// when it is first needed, sleeps on the links in its place, and serves what nobody waits for.
//
// Any thread may call any method, also after close().
class Messenger {
 public:
  Messenger(const TransportContext& context, EngineOwner& owner);
  ~Messenger() { close("the runtime could not start"); }

  [[nodiscard]] const PeerTable& table() const { return table_; }
  // The handler runs under this object's lock, and never after close().
  void set_stray_offer_handler(StrayOfferHandler handler) {
    const std::lock_guard lock(mutex_);
    matcher_.set_stray_offer_handler(std::move(handler));
  }

  // `members` are the ranks that a receive from any rank is open to. This may have to dial.
  void submit(const OperationPtr& op, const std::vector<int>& members, WaitHint hint);
  // Returns false at the deadline.
  bool wait(Operation& op, Time deadline);
  // Has the thread serve an operation whose submitter has not waited after all.
  void request_progress();
  // Implements hvd_cancel.
  bool cancel(Operation& op);

  // These three may be called under the reactor's lock.
  void on_join(const std::vector<bool>& joined);
  void on_departure(const AbortNotice& notice);
  void abort(const std::string& reason);
  // Fails all operations, and lets go of the context.
  void close(const std::string& reason);

 private:
  // What other threads have to tell, without waiting for a copy that is under way.
  struct News {
    std::vector<std::pair<int, LinkPtr>> links;
    std::vector<AbortNotice> departures;
    std::optional<std::vector<bool>> joined;
    std::optional<Error> failure;
  };

  void tell(const std::function<void(News&)>& add);
  void connect(int rank, const Operation& op);
  void send_to_self(Operation& op);
  void serve();

  // The callers of the rest hold `mutex_`.
  MessageStream& stream_of(int rank) {
    return streams_.try_emplace(rank, rank, matcher_).first->second;
  }
  bool progress();
  void take_news();
  void fail_hopeless();
  // Returns why no more bytes can move to or from that rank, or null.
  [[nodiscard]] const AbortNotice* loss_of(int rank, int link_error);
  Error blame(const AbortNotice& loss);
  [[nodiscard]] bool is_idle();
  void call_thread();
  [[nodiscard]] std::vector<OperationPtr> operations();
  // These two return when to look again.
  Time check_for_join(std::unique_lock<std::mutex>& lock);
  Time check_for_stall(std::unique_lock<std::mutex>& lock);

  const PeerTable& table_;
  const Duration failure_timeout_;
  const std::string hold_file_;
  const int rank_;
  const bool is_oversubscribed_;
  EngineOwner& owner_;
  EventFd event_;

  std::mutex news_mutex_;  // It is taken last.
  News news_;
  std::atomic<bool> has_news_ = false;

  std::mutex dial_mutex_;  // It is taken first, before the reactor's lock.
  std::mutex mutex_;       // The reactor never takes it.
  std::condition_variable progressed_;
  MessageMatcher matcher_;
  std::map<int, MessageStream> streams_;
  std::map<int, AbortNotice> losses_;  // By rank.
  std::optional<Error> failure_;
  StallInspector stalls_;
  std::vector<bool> joined_;   // By rank. It is empty until the first join.
  Time quiet_since_ = kNever;  // No byte has moved since then, and no rank has joined.
  int movers_ = 0;             // The callers that are moving bytes themselves.
  int sleepers_ = 0;           // Those that wait for `progressed_`.
  std::thread thread_;
  std::optional<MessageLinks> links_;  // It is last, because it calls back at once.
};

}  // namespace hvd
