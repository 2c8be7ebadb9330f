// The launcher's end of --sync, for all hosts of a pool. The files travel on the link to each
// host's agent, so every connector serves. agent/sync/receiver.h has the conversation.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "launcher/hosts/agent_starter.h"
#include "launcher/hosts/sync/progress.h"
#include "rpc/connection.h"

namespace hvd {

class SyncSender {
 public:
  struct Handlers {
    std::function<void(int host, const pb::Command&, const SharedCommand&)> send;
    std::function<void(int host, const HostError&)> fail;  // It must call cancel().
    std::function<bool()> may_draw;                        // As in SyncProgress.
  };

  SyncSender(EventLoop& loop, std::string directory, Handlers handlers);

  // Returns the marker for the host's Prepare.
  std::string begin(int host, const std::string& name);
  // The host must be active.
  void on_event(int host, const pb::SyncEvent& event);
  void cancel(int host);
  [[nodiscard]] bool is_active(int host) const { return transfers_.contains(host); }
  [[nodiscard]] bool is_copying() const { return progress_.is_shown(); }

 private:
  class Marker;
  struct Listing {
    pb::SyncManifest manifest;
    SharedCommand command;
    std::vector<std::string> credentials;
    std::string error;
    std::chrono::steady_clock::time_point made;
  };
  struct Transfer {
    enum class Stage { looking, listing, comparing, queued, sending, sent };

    Stage stage = Stage::looking;
    std::string name;
    std::shared_ptr<Marker> marker;  // Until the host has looked for it.
    std::shared_ptr<const Listing> listing;
    std::vector<uint32_t> files;
    uint64_t file_bytes = 0;
    uint64_t unsent_bytes = 0;  // An estimate of the archive's.
    std::unique_ptr<ChildProcess> tar;
    Watched archive;
    int chunks_under_way = 0;
    bool is_reading = false;
  };
  using Stage = Transfer::Stage;

  void send_manifests();
  void on_listed(const std::shared_ptr<const Listing>& listing);
  void on_wanted(int host, const pb::SyncEvent::Wanted& wanted);
  void start_archives();
  void start_archive(int host);
  void on_tar_exit(int host, ExitStatus status);
  void pump(int host);
  void send_chunk(int host, std::string bytes) const;
  void fail(int host, const std::string& why) const;
  [[nodiscard]] std::vector<int> hosts_in(Stage stage) const;

  EventLoop& loop_;
  std::string directory_;
  Handlers handlers_;
  std::weak_ptr<Marker> marker_;
  std::weak_ptr<const Listing> listing_;  // Hosts that come together share one.
  bool is_listing_ = false;
  std::map<int, Transfer> transfers_;
  SyncProgress progress_;
  CallbackScope scope_;
};

}  // namespace hvd
