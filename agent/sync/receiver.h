// The agent's end of --sync, which comes between Prepare and Prepared:
//
//   launcher             agent
//   Prepare         ->            A host that sees the marker has finished.
//                   <-   wants_manifest
//   manifest        ->            So has one that lacks nothing, or that must refuse.
//                   <-   wanted
//   archive         ->            The launcher keeps a few chunks under way.
//                   <-   took_chunk
//   archive, empty  ->
//                   <-   finished
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "common/callback_scope.h"
#include "proto/control.pb.h"

namespace hvd {

class SyncDestination;

class SyncReceiver {
 public:
  struct Handlers {
    std::function<void(pb::Event)> send;
    std::function<void(const pb::Prepared& problems)> on_done;
  };

  SyncReceiver(EventLoop& loop, const pb::Prepare& request, Handlers handlers);

  void handle_command(const pb::SyncCommand& command);
  // The launcher is gone. No handler is called afterwards.
  void abandon();
  // Whether the agent's exit would leave temporary files behind.
  [[nodiscard]] bool is_writing() const { return is_writing_; }

 private:
  void compare(const pb::SyncManifest& manifest);
  void unpack();
  void feed();
  void install_when_due();
  void send(const pb::SyncEvent& event) const;
  void finish();
  [[nodiscard]] bool has_failed() const;

  EventLoop& loop_;
  Handlers handlers_;
  std::string directory_;
  bool keeps_changes_;
  std::shared_ptr<SyncDestination> destination_;  // One background step at a time uses it.
  pb::Prepared report_;
  Watched pipe_;                    // tar reads the other end.
  std::deque<std::string> chunks_;  // What the pipe has yet to take.
  bool is_writing_ = false;
  bool is_unpacked_ = false;
  bool is_complete_ = false;  // The launcher has sent the whole archive.
  bool is_abandoned_ = false;
  CallbackScope scope_;
};

}  // namespace hvd
