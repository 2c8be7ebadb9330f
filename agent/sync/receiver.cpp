#include "agent/sync/receiver.h"

#include <unistd.h>

#include <algorithm>

#include "agent/problems.h"
#include "agent/sync/destination.h"
#include "common/io.h"
#include "common/resource_limits.h"

namespace hvd {
namespace {

// Returns the problems that `step` reports or throws.
template <typename Step>
pb::Prepared problems_of(const Step& step) {
  pb::Prepared report;
  try {
    step(report);
  } catch (const std::exception& error) {
    add_problem(report, Severity::cannot_start, cat("--sync: ", error.what()), "");
  }
  return report;
}

}  // namespace

SyncReceiver::SyncReceiver(EventLoop& loop, const pb::Prepare& request, Handlers handlers)
    : loop_(loop),
      handlers_(std::move(handlers)),
      directory_(request.directory()),
      keeps_changes_(request.sync().keeps_changes()),
      scope_(loop) {
  scope_.in_background(
      [directory = directory_, marker = request.sync().marker()] {
        return !marker.empty() && ::access(cat(directory, '/', marker).c_str(), F_OK) == 0;
      },
      [this](bool is_shared) {
        if (is_shared) return finish();
        pb::SyncEvent event;
        event.mutable_wants_manifest();
        send(event);
      });
}

void SyncReceiver::handle_command(const pb::SyncCommand& command) {
  if (command.has_manifest()) return compare(command.manifest());
  if (!is_writing_) return;  // The launcher has yet to hear of a failure.
  is_complete_ = command.archive().empty();
  chunks_.push_back(command.archive());
  if (chunks_.size() == 1) feed();
  install_when_due();
}

void SyncReceiver::compare(const pb::SyncManifest& manifest) {
  destination_ = std::make_shared<SyncDestination>(directory_, manifest, keeps_changes_);
  scope_.in_background(
      [destination = destination_] {
        std::vector<uint32_t> files;
        pb::Prepared problems =
            problems_of([&](pb::Prepared& report) { files = destination->compare(report); });
        return std::pair(problems, files);
      },
      [this](const std::pair<pb::Prepared, std::vector<uint32_t>>& result) {
        const auto& [problems, files] = result;
        report_.MergeFrom(problems);
        if (files.empty() || is_abandoned_) return finish();
        unpack();
        pb::SyncEvent event;
        event.mutable_wanted()->mutable_files()->Assign(files.begin(), files.end());
        send(event);
      });
}

// This needs a thread even at a limit, because on the loop tar would wait for ever for its input.
void SyncReceiver::unpack() {
  auto [theirs, ours] = make_pipe();
  pipe_ = Watched(loop_, std::move(ours));
  const auto done = scope_.from_any_thread([this](const pb::Prepared& problems) {
    report_.MergeFrom(problems);
    is_unpacked_ = true;
    install_when_due();
  });
  make_thread([destination = destination_, archive = std::move(theirs), done] {
    done(problems_of([&](pb::Prepared&) { destination->unpack(archive.get()); }));
  }).detach();
  is_writing_ = true;
}

void SyncReceiver::feed() {
  for (; !chunks_.empty(); chunks_.pop_front()) {
    std::string& chunk = chunks_.front();
    if (chunk.empty()) pipe_.close();
    // tar may exit before it has read an archive's padding. Its status tells whether it has failed.
    while (pipe_ && !chunk.empty()) {
      const ssize_t size = ::write(pipe_.get(), chunk.data(), chunk.size());
      if (size < 0 && errno == EAGAIN) return pipe_.when_writable([this] { feed(); });
      size < 0 ? pipe_.close() : void(chunk.erase(0, size));
    }
    pb::SyncEvent event;
    event.mutable_took_chunk();
    send(event);
  }
}

// An archive that ends between two files looks whole to tar, so the launcher's word is needed too.
void SyncReceiver::install_when_due() {
  const bool gives_up = is_abandoned_ || has_failed();
  if (!destination_ || !is_unpacked_ || !(is_complete_ || gives_up)) return;
  pipe_.close();
  scope_.in_background(
      [destination = std::exchange(destination_, nullptr), gives_up] {
        pb::Prepared problems;
        if (!gives_up) {
          problems = problems_of([&](pb::Prepared& report) { destination->install(report); });
        }
        destination->clean_up();
        return problems;
      },
      [this](const pb::Prepared& problems) {
        report_.MergeFrom(problems);
        is_writing_ = false;
        finish();
      });
}

void SyncReceiver::abandon() {
  is_abandoned_ = true;
  pipe_.close();
  install_when_due();
}

void SyncReceiver::send(const pb::SyncEvent& event) const {
  pb::Event whole;
  *whole.mutable_sync() = event;
  if (!is_abandoned_) handlers_.send(std::move(whole));
}

void SyncReceiver::finish() {
  destination_.reset();
  pb::SyncEvent event;
  event.set_finished(!has_failed());
  send(event);
  if (!is_abandoned_) handlers_.on_done(report_);
}

bool SyncReceiver::has_failed() const {
  return std::ranges::any_of(report_.problems(), &pb::Problem::status);
}

}  // namespace hvd
