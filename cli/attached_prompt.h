// Gives `hvdrun attach` the prompt of a rank that has stopped at a breakpoint.
#pragma once

#include <optional>

#include "launcher/history/control_socket.h"
#include "launcher/output/prompt.h"

namespace hvd {

class AttachedPrompt {
 public:
  // Call it often, with the job's latest record. It does nothing until that shows a breakpoint.
  void poll(const JobRecord& record);

 private:
  std::optional<std::string> ask(const std::string& question);
  std::optional<Prompt::View> view(uint64_t position);
  std::optional<uint64_t> type(uint64_t position, const std::string& line);

  std::optional<ControlClient> client_;
  std::optional<Prompt> prompt_;
  bool has_explained_ = false;
};

}  // namespace hvd
