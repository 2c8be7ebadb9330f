#include "daemon/admission.h"

#include <algorithm>
#include <array>

#include "common/io.h"
#include "common/strings.h"
#include "common/text.h"
#include "config/job_spec.h"

namespace hvd {
namespace {

// A whole line fits in a socket's buffer.
constexpr size_t kMaxFieldBytes = 8 << 10;
constexpr size_t kMaxLineBytes = 6 * kMaxFieldBytes;

// These are in the order of the two enumerations.
using KindNames = std::array<std::string_view, 4>;
constexpr KindNames kRequests{"take", "look", "resume", "wait"};
constexpr KindNames kReplies{"yes", "no", "waiting", "ready"};

template <typename Kind>
bool parse_kind(const KindNames& names, const std::string& field, Kind& kind) {
  const auto* const found = std::ranges::find(names, field);
  if (found != names.end()) kind = static_cast<Kind>(found - names.begin());
  return found != names.end();
}

template <typename Number>
bool parse_number(const std::string& field, int64_t most, Number& number) {
  const int64_t value = parse_integer(field).value_or(-1);
  number = static_cast<Number>(value);
  return value >= 0 && value <= most;
}

std::optional<ReservationRequest> parse_request(const std::vector<std::string>& fields) {
  ReservationRequest request;
  if (fields.empty() || !parse_kind(kRequests, fields[0], request.kind)) return std::nullopt;
  // A launcher of any version may ask for a relay.
  if (request.kind == ReservationRequest::Kind::resume) return request;
  if (fields.size() != 6 || !parse_number(fields[1], kMaxRanksPerHost, request.slots)) {
    return std::nullopt;
  }
  if (fields[2] != "any") request.gpus = split_list(fields[2]);
  request.job_name = fields[3];
  QueueTicket ticket;
  if (parse_number(fields[4], QueueTicket::kMaxNumber, ticket.number) &&
      parse_number(fields[5], QueueTicket::kMaxNumber, ticket.nonce)) {
    request.ticket = ticket;
  }
  if (request.kind == ReservationRequest::Kind::wait && !request.ticket) return std::nullopt;
  return request;
}

std::optional<AdmissionReply> parse_reply(const std::vector<std::string>& fields) {
  if (fields.size() != 8) return std::nullopt;
  AdmissionReply reply{.problem = fields[6], .fix = fields[7]};
  const bool is_valid = parse_kind(kReplies, fields[0], reply.kind) &&
                        parse_number(fields[1], kMaxRanksPerHost, reply.free_gpus) &&
                        parse_number(fields[2], kMaxRanksPerHost, reply.unreserved_gpus) &&
                        parse_number(fields[3], kMaxRanksPerHost, reply.all_gpus) &&
                        parse_number(fields[4], QueueTicket::kMaxNumber, reply.last_ticket) &&
                        parse_number(fields[5], 1, reply.is_busy);
  return is_valid ? std::optional(reply) : std::nullopt;
}

}  // namespace

void AdmissionChannel::send(const ReservationRequest& request) {
  const auto& [kind, slots, gpus, job_name, ticket] = request;
  send(Fields{cat(kRequests.at(static_cast<size_t>(kind))), cat(slots),
              gpus ? join(*gpus, ",") : "any", job_name, ticket ? cat(ticket->number) : "",
              ticket ? cat(ticket->nonce) : ""});
}

void AdmissionChannel::send(const AdmissionReply& reply) {
  send(Fields{cat(kReplies.at(static_cast<size_t>(reply.kind))), cat(reply.free_gpus),
              cat(reply.unreserved_gpus), cat(reply.all_gpus), cat(reply.last_ticket),
              reply.is_busy ? "1" : "0", reply.problem, reply.fix});
}

void AdmissionChannel::await_request(
    const std::function<void(std::optional<ReservationRequest>)>& handler) {
  await([handler](const Fields& fields) { handler(parse_request(fields)); });
}

void AdmissionChannel::await_reply(
    const std::function<void(std::optional<AdmissionReply>)>& handler) {
  await([handler](const Fields& fields) { handler(parse_reply(fields)); });
}

void AdmissionChannel::send(Fields fields) {
  for (std::string& field : fields) {
    field.resize(std::min(field.size(), kMaxFieldBytes));
    for (const char separator : {'\t', '\n'}) std::ranges::replace(field, separator, ' ');
  }
  const std::string line = join(fields, "\t") + '\n';
  // A peer that has stopped reading must not hold up the loop. The next read notices the failure.
  if (::send(socket_.get(), line.data(), line.size(), MSG_NOSIGNAL) != std::ssize(line)) {
    ::shutdown(socket_.get(), SHUT_RDWR);
  }
}

void AdmissionChannel::await(const std::function<void(const Fields&)>& handler) {
  socket_.when_readable([this, handler] {
    while (const auto byte = read_some(socket_.get(), 1)) {
      if (byte->empty() || line_.size() > kMaxLineBytes) return handler({});
      if (*byte == "\n") return handler(split(std::exchange(line_, {}), '\t'));
      line_ += *byte;
    }
    await(handler);
  });
}

}  // namespace hvd
