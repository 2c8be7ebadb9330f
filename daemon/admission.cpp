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
  if (!count || *count < 0 || *count > kMostRanksPerHost) return std::nullopt;
  return static_cast<int>(*count);
}

}  // namespace

void AdmissionLine::send(const Claim& claim) {
  send(Fields{claim.only_looking ? "look" : "take", cat(claim.slots),
              claim.gpus ? join(*claim.gpus, ",") : "any", claim.job_name});
}

void AdmissionLine::send(const Answer& answer) {
  send(Fields{answer.go_on ? "yes" : "no", cat(answer.free_gpus), answer.problem, answer.fix});
}

void AdmissionLine::await_claim(const std::function<void(std::optional<Claim>)>& handler) {
  await([handler](const Fields& fields) {
    if (fields.size() != 4 || !count_in(fields[1])) return handler(std::nullopt);
    if (fields[0] != "look" && fields[0] != "take") return handler(std::nullopt);
    Claim claim{*count_in(fields[1]), std::nullopt, fields[0] == "look", fields[3]};
    if (fields[2] != "any") claim.gpus = split_list(fields[2]);
    handler(claim);
  });
}

void AdmissionLine::await_answer(const std::function<void(std::optional<Answer>)>& handler) {
  await([handler](const Fields& fields) {
    if (fields.size() != 4 || !count_in(fields[1])) return handler(std::nullopt);
    handler(Answer{fields[0] == "yes", *count_in(fields[1]), fields[2], fields[3]});
  });
}

void AdmissionLine::send(Fields fields) {
  for (std::string& field : fields) {
    field.resize(std::min(field.size(), kLongestField));
    std::ranges::replace_if(field, [](char c) { return c == '\t' || c == '\n'; }, ' ');
  }
  write_all(socket_.get(), join(fields, "\t") + '\n');  // Reading finds out if this fails.
}

void AdmissionLine::await(const std::function<void(const Fields&)>& handler) {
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
