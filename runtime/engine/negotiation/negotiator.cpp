#include "runtime/engine/negotiation/negotiator.h"

#include <algorithm>

#include "common/wire.h"

namespace hvd {
namespace {

enum Flags : uint8_t {
  kPlain = 1,  // Whole requests only, none of which changes the matcher's state.
  kHasPayload = 2,
};

constexpr char kRequestRecord = 'r';
constexpr char kLaunchedRecord = 'l';
constexpr char kTurnRecord = 't';
constexpr char kRefusalRecord = 'x';

// A message starts with the piece's length, and the flags below that.
using Head = uint32_t;
constexpr int kFlagBits = 8;

// A payload makes each member's message differ, so that all copies of the requests have to travel.
constexpr size_t kAllRequestsBytes = size_t{128} << 10;

}  // namespace

Negotiator::Negotiator(Team& team, Board& board, HostExecutor& executor, const Tracer& tracer)
    : layout_(team.layout()),
      board_(board),
      executor_(executor),
      tracer_(tracer),
      matcher_(layout_.size(), [&team](int member) { return team.describe(member); }),
      unread_(layout_.size()),
      payloads_(layout_.size()) {}

void Negotiator::post(std::vector<OperationPtr>& operations, std::span<const uint64_t> turns) {
  posted_.clear();
  posted_.swap(operations);
  // While a launch is unmatched, one name may mean different operations on different members.
  bool plain =
      unsent_.empty() && turns.empty() && !posted_.empty() && !matcher_.has_unmatched_launches();
  for (const OperationPtr& op : posted_) {
    const char type = op->launched_ahead ? kLaunchedRecord : kRequestRecord;
    append_with_length(unsent_, [&] { op->request.encode(unsent_ += type); });
    plain = plain && op->request.kind != OpKind::join && !op->launched_ahead;
  }
  for (const uint64_t serial : turns) {
    append_with_length(unsent_, [&] { WireWriter(unsent_ += kTurnRecord).number(serial); });
  }

  const std::span<char> draft = board_.draft();
  const size_t room = draft.size() - sizeof(Head);
  const size_t piece = std::min(unsent_.size(), room);
  plain = plain && piece == unsent_.size();
  const bool may_differ = layout_.nodes() == 1 || piece * layout_.size() <= kAllRequestsBytes;
  const size_t payload = plain && may_differ ? executor_.payload_bytes(posted_) : SIZE_MAX;
  const bool has_payload = payload <= room - piece;

  flags_ = (plain ? kPlain : 0) | (has_payload ? kHasPayload : 0);
  head_bytes_ = sizeof(Head) + piece;
  // The payload first: a peer that spins on the cell's first line should see it change only once.
  if (has_payload) {
    executor_.pack_payload(posted_, reinterpret_cast<std::byte*>(draft.data() + head_bytes_));
  }
  std::memcpy(draft.data() + sizeof(Head), unsent_.data(), piece);
  const auto head = static_cast<Head>(piece << kFlagBits | flags_);
  std::memcpy(draft.data(), &head, sizeof head);
  board_.post(head_bytes_ + (has_payload ? payload : 0));
  unsent_.erase(0, piece);
}

void Negotiator::refuse(std::string_view reason) {
  append_with_length(unsent_, [&] { (unsent_ += kRefusalRecord) += reason; });
}

bool Negotiator::is_unanimous() const {
  if ((flags_ & kPlain) == 0) return false;
  if (board_.known_alike()) return true;
  const std::string_view mine = board_.message(layout_.me).substr(0, head_bytes_);
  for (int member = 0; member < layout_.size(); ++member) {
    if (member != layout_.me && !board_.message(member).starts_with(mine)) return false;
  }
  return true;
}

Agreement& Negotiator::conclude() {
  agreement_.unanimous.clear();
  agreement_.matches.clear();
  agreement_.turns.clear();
  agreement_.already_reduced = false;
  if (!is_unanimous()) {
    posted_.clear();
    const Time now = Clock::now();
    for (int member = 0; member < layout_.size(); ++member) read_records(member, now);
    return agreement_;
  }

  // No member had these names in flight before, so the matcher need not hear of them.
  agreement_.unanimous.swap(posted_);
  for (const OperationPtr& op : agreement_.unanimous) {
    if (op->request.is_uneven()) op->rows_by_member.assign(layout_.size(), op->request.own_rows());
  }
  if ((flags_ & kHasPayload) != 0) {
    for (int member = 0; member < layout_.size(); ++member) {
      payloads_[member] =
          reinterpret_cast<const std::byte*>(board_.message(member).data() + head_bytes_);
    }
    executor_.reduce_payloads(agreement_.unanimous, payloads_);
    agreement_.already_reduced = true;
  }
  return agreement_;
}

void Negotiator::read_records(int member, Time now) {
  const std::string_view message = board_.message(member);
  Head head = 0;
  message.copy(reinterpret_cast<char*>(&head), sizeof head);
  std::string& unread = unread_[member];
  std::string_view stream = unread += message.substr(sizeof head, head >> kFlagBits);
  while (const auto record = first_with_length(stream)) {
    if (record->starts_with(kTurnRecord)) {
      agreement_.turns.push_back(WireReader(record->substr(1)).number());
    } else if (record->starts_with(kRefusalRecord)) {
      agreement_.refusal = record->substr(1);
    } else {
      tracer_.heard(record->substr(1), layout_.ranks[member]);
      matcher_.hear(member, record->substr(1), now, agreement_.matches,
                    record->starts_with(kLaunchedRecord));
    }
    stream.remove_prefix(kLengthBytes + record->size());
  }
  unread.erase(0, unread.size() - stream.size());
}

}  // namespace hvd
