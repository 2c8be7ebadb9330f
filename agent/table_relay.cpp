#include "agent/table_relay.h"

#include <sys/socket.h>

#include <algorithm>

#include "common/io.h"
#include "common/wire.h"

namespace hvd {
namespace {

constexpr size_t kMaxRequestBytes = 10;
constexpr double kMaxPatienceSeconds = 15;

// For a socket that another thread is given: passes it to `take` on the loop, if `owner` still
// lives.
auto to_loop(EventLoop& loop, std::weak_ptr<void> owner, auto take) {
  return [&loop, owner = std::move(owner), take](Fd socket, const auto&... more) {
    loop.post([=, held = std::make_shared<Fd>(std::move(socket))] {
      if (!owner.expired()) take(std::move(*held), more...);
    });
  };
}

}  // namespace

TableRelay::TableRelay(EventLoop& loop, Handlers handlers)
    : loop_(loop), handlers_(std::move(handlers)), deadline_(loop) {}

// Long enough for a table to come down the tree. An elastic job's Abort may wait behind it, so it
// must be short against whatever time the launcher gives workers to react.
void TableRelay::set_failure_timeout(double seconds) {
  patience_ = std::chrono::duration<double>(std::min(seconds / 6, kMaxPatienceSeconds));
}

void TableRelay::listen(Fd socket, const std::vector<std::string>& addresses) {
  listener_.emplace(std::move(socket), to_loop(loop_, alive_, [this](Fd call) {
                      read_request(callers_.insert(callers_.end(), {{loop_, std::move(call)}}));
                    }));
  pb::Event event;
  event.set_relay_ticket(listener_->ticket(addresses));
  handlers_.report(std::move(event));
}

void TableRelay::deliver(const pb::Deliver& delivery) {
  if (!delivery.recipients().empty()) {
    deliveries_.push_back(delivery);
    if (deliveries_.size() > 1) return;
  } else if (!deliveries_.empty() && !fetch_ && delivery.table() == deliveries_.front().table()) {
    deliveries_.front().set_frame(delivery.frame());
  } else {
    fail(ErrorKind::system, "the agent received a table that it has not asked for");
  }
  pass_on_deliveries();
}

void TableRelay::pass_on_deliveries() {
  while (!deliveries_.empty()) {
    if (deliveries_.front().frame().empty()) return begin_fetch();
    const pb::Deliver delivery = std::move(deliveries_.front());
    deliveries_.pop_front();
    if (listens() && delivery.table() != 0) {
      latest_table_ = delivery.table();
      latest_answer_ = std::make_shared<const std::string>(with_length(delivery.frame()));
      for (auto next = callers_.begin(); next != callers_.end();) answer(next++);
    }
    handlers_.on_delivery(delivery);
  }
}

void TableRelay::begin_fetch() {
  fetch_ = std::make_shared<Fetch>();
  deadline_.start(patience_, [this] { end_fetch("no answer in time"); });
  const auto ask = [this](Fd socket, const std::string& failure) {
    if (!socket) return end_fetch(failure);
    std::string request;
    WireWriter(request).number(deliveries_.front().table());
    write_all(socket.get(), with_length(request));
    fetch_->socket = Watched(loop_, std::move(socket));
    read_table();
  };
  try {
    connect_back(deliveries_.front().source(), to_loop(loop_, fetch_, ask));
  } catch (const std::exception& error) {
    end_fetch(error.what());
  }
}

void TableRelay::read_table() {
  while (const auto bytes = read_some(fetch_->socket.get())) {
    if (bytes->empty()) return end_fetch("the connection closed");
    const auto table = first_with_length(fetch_->received += *bytes);
    if (!table) continue;
    deliveries_.front().set_frame(std::string(*table));
    end_fetch("");
    return pass_on_deliveries();
  }
  fetch_->socket.when_readable([this] { read_table(); });
}

void TableRelay::end_fetch(const std::string& failure) {
  fetch_.reset();
  deadline_.cancel();
  pb::Event event;
  event.mutable_fetched()->set_table(deliveries_.front().table());
  event.mutable_fetched()->set_failure(failure);
  handlers_.report(std::move(event));
}

// It goes on reading after the request, to notice a caller that has given up.
void TableRelay::read_request(CallerRef caller) {
  const auto bytes = read_some(caller->socket.get());
  if (bytes && bytes->empty()) return void(callers_.erase(caller));
  caller->request += bytes.value_or("");
  if (const auto request = first_with_length(caller->request, kMaxRequestBytes)) {
    caller->table = WireReader(*request).number();
  }
  caller->socket.when_readable([this, caller] { read_request(caller); });
  answer(caller);
}

void TableRelay::answer(CallerRef caller) {
  if (caller->table == 0 || caller->table > latest_table_ || caller->answer) return;
  // An elastic job has moved on to another generation.
  if (caller->table < latest_table_) return void(callers_.erase(caller));
  caller->answer = latest_answer_;
  write_answer(caller);
}

// The caller hangs up when it has everything, and after an error reading finds it closed too.
void TableRelay::write_answer(CallerRef caller) {
  const std::string_view rest = std::string_view(*caller->answer).substr(caller->sent);
  const ssize_t sent = ::send(caller->socket.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
  if (sent < 0 ? errno != EAGAIN : sent == std::ssize(rest)) return;
  caller->sent += std::max<ssize_t>(sent, 0);
  caller->socket.when_writable([this, caller] { write_answer(caller); });
}

}  // namespace hvd
