#include "daemon/admission.h"

#include <algorithm>

#include "common/io.h"
#include "common/strings.h"
#include "common/text.h"
#include "config/job_spec.h"

namespace hvd {
namespace {

// A whole line fits in a socket's buffer, so sending one never waits.
constexpr size_t kLongestField = 8 << 10;
constexpr size_t kLongestLine = 6 * kLongestField;

std::optional<int> count_in(const std::string& field) {
  const auto count = parse_integer(field);
  if (!count || *count < 0 || *count > kMaxRanksPerHost) return std::nullopt;
  return static_cast<int>(*count);
}

}  // namespace

void AdmissionChannel::send(const ReservationRequest& claim) {
  send(Fields{claim.check_only ? "look" : "take", cat(claim.slots),
              claim.gpus ? join(*claim.gpus, ",") : "any", claim.job_name});
}

void AdmissionChannel::send(const AdmissionReply& answer) {
  send(Fields{answer.admitted ? "yes" : "no", cat(answer.free_gpus), answer.problem, answer.fix});
}

void AdmissionChannel::await_request(
    const std::function<void(std::optional<ReservationRequest>)>& handler) {
  await([handler](const Fields& fields) {
    if (fields.size() != 4 || !count_in(fields[1])) return handler(std::nullopt);
    if (fields[0] != "look" && fields[0] != "take") return handler(std::nullopt);
    ReservationRequest claim{*count_in(fields[1]), std::nullopt, fields[0] == "look", fields[3]};
    if (fields[2] != "any") claim.gpus = split_list(fields[2]);
    handler(claim);
  });
}

void AdmissionChannel::await_reply(
    const std::function<void(std::optional<AdmissionReply>)>& handler) {
  await([handler](const Fields& fields) {
    if (fields.size() != 4 || !count_in(fields[1])) return handler(std::nullopt);
    handler(AdmissionReply{fields[0] == "yes", *count_in(fields[1]), fields[2], fields[3]});
  });
}

void AdmissionChannel::send(Fields fields) {
  for (std::string& field : fields) {
    field.resize(std::min(field.size(), kLongestField));
    std::ranges::replace_if(field, [](char c) { return c == '\t' || c == '\n'; }, ' ');
  }
  write_all(socket_.get(), join(fields, "\t") + '\n');  // Reading finds out if this fails.
}

void AdmissionChannel::await(const std::function<void(const Fields&)>& handler) {
  socket_.when_readable([this, handler] {
    while (const auto byte = read_some(socket_.get(), 1)) {
      if (byte->empty() || line_.size() > kLongestLine) return handler({});
      if (*byte == "\n") return handler(split(std::exchange(line_, {}), '\t'));
      line_ += *byte;
    }
    await(handler);
  });
}

}  // namespace hvd
