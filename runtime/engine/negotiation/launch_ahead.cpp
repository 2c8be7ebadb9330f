#include "runtime/engine/negotiation/launch_ahead.h"

#include <charconv>
#include <optional>
#include <utility>

namespace hvd {
namespace {

// A loop with more launches than this is not recognised.
constexpr size_t kRecentLaunches = 4096;
constexpr int kRightPredictions = 2;

struct Numbered {
  std::string_view stem;
  int64_t number = 0;
};

std::optional<Numbered> split_number(std::string_view name) {
  const size_t digits = name.rfind('.') + 1;
  Numbered parts{name.substr(0, digits)};
  const char* const end = name.data() + name.size();
  const auto [stop, error] = std::from_chars(name.data() + digits, end, parts.number);
  const bool is_number = error == std::errc() && stop == end && name[digits] > '0';
  return is_number && parts.stem.ends_with(".noname.") ? std::optional(parts) : std::nullopt;
}

}  // namespace

// Equal keys at one position mean equal requests. An unnamed operation's number goes by its
// distance from the previous one, which is what a loop repeats.
std::string LaunchPredictor::key_of(const Request& request) const {
  const std::optional<Numbered> unnamed = split_number(request.name);
  std::string key(unnamed ? unnamed->stem : request.name);
  key += '\0';
  if (unnamed) append_text(key, unnamed->number - last_number_[static_cast<size_t>(request.kind)]);
  key += '\0';
  // The shapes of these differ between ranks, and they are never launched ahead.
  if (!request.is_uneven()) request.encode(key, false);
  return key;
}

const LaunchPredictor::Known::value_type* LaunchPredictor::prediction() const {
  const uint64_t distance = length_ - predicted_;
  return distance > 0 && distance <= recent_.size() ? recent_[recent_.size() - distance] : nullptr;
}

bool LaunchPredictor::expects(const Request& request) const {
  const Known::value_type* next = prediction();
  return next != nullptr && next->second.right_predictions >= kRightPredictions &&
         !request.is_uneven() && next->first == key_of(request);
}

void LaunchPredictor::record(const Request& request) {
  const auto [entry, is_new] = known_.try_emplace(key_of(request));
  Seen& seen = entry->second;
  if (&*entry == prediction()) {
    seen.right_predictions = std::min(seen.right_predictions + 1, kRightPredictions);
  } else if (!is_new) {
    predicted_ = seen.last_position;
  }
  ++predicted_;
  seen.last_position = length_++;
  recent_.push_back(&*entry);
  if (const auto unnamed = split_number(request.name)) {
    last_number_[static_cast<size_t>(request.kind)] = unnamed->number;
  }
  if (recent_.size() <= kRecentLaunches) return;
  if (recent_.front()->second.last_position == length_ - recent_.size()) {
    known_.erase(known_.find(recent_.front()->first));
  }
  recent_.pop_front();
}

std::vector<OperationPtr> LaunchSequencer::take_batch(uint64_t count) {
  if (taken_ == count) return std::exchange(held_, {});
  auto next = launched_.extract(taken_ + 1);
  if (next.empty()) return {};
  ++taken_;
  return {std::move(next.mapped())};
}

}  // namespace hvd
