#include "common/address_race.h"

#include "common/error.h"

namespace hvd {

void AddressRace::start_due(const std::function<void(size_t)>& start) {
  using std::chrono::steady_clock;
  while (started_ < attempts_.size() && (steady_clock::now() >= next_start_ || !any_running())) {
    const size_t attempt = started_++;
    attempts_[attempt].is_running = true;
    try {
      start(attempt);
    } catch (const Error& error) {
      end(attempt, error.what());
    }
    next_start_ = steady_clock::now() + head_start_;
  }
}

std::vector<std::string> AddressRace::report(const std::vector<std::string>& labels) const {
  std::vector<std::string> lines(started_);
  for (size_t i = 0; i < started_; ++i) lines[i] = cat(labels[i], ": ", attempts_[i].problem);
  return lines;
}

std::vector<size_t> AddressRace::wait(std::chrono::milliseconds timeout) const {
  std::vector<pollfd> sockets;
  for (const Attempt& attempt : attempts_) {
    if (attempt.is_running) sockets.push_back(attempt.watched);
  }
  ::poll(sockets.data(), sockets.size(), std::max(0, static_cast<int>(timeout.count())));
  std::vector<size_t> ready;
  for (size_t i = 0, polled = 0; i < attempts_.size(); ++i) {
    if (attempts_[i].is_running && sockets[polled++].revents != 0) ready.push_back(i);
  }
  return ready;
}

}  // namespace hvd
