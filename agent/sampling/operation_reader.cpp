#include "agent/sampling/operation_reader.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/text.h"
#include "proto/debugging.h"

namespace hvd {

using debugging::Record;
using flight_recorder::Buffer;

// The count is read after the scan here, and before it in finish(), so no loss is made up.
OperationReader::OperationReader(const Buffer& buffer) {
  scan(buffer, false);
  accounted_ = buffer.ended;
}

std::string OperationReader::read(const Buffer& buffer) {
  const uint64_t ended = buffer.ended;
  return std::exchange(ended_, ended) == ended ? "" : scan(buffer, false);
}

std::string OperationReader::finish(const Buffer& buffer) {
  const uint64_t ended = buffer.ended;
  std::string records = scan(buffer, true);
  if (ended <= accounted_) return records;
  return cat(records, static_cast<char>(Record::warning),
             "\tsome operations are missing, because they came faster than they could be read\n");
}

std::string OperationReader::scan(const Buffer& buffer, bool with_pending) {
  std::string records;
  for (size_t index = 0; index < numbers_.size(); ++index) {
    const flight_recorder::Entry& entry = buffer.entries[index];
    const uint64_t number = entry.number.load(std::memory_order_acquire);
    if (number == 0 || number == numbers_[index]) continue;
    const int64_t ended_at = entry.ended_at;
    if (ended_at == 0 && !with_pending) continue;
    const int64_t submitted_at = entry.submitted_at;
    const uint64_t set = entry.set;
    std::string name(entry.name, ::strnlen(entry.name, sizeof entry.name));
    std::atomic_thread_fence(std::memory_order_acquire);
    if (entry.number.load() != number) continue;  // The seqlock shows a torn read.
    numbers_[index] = number;
    accounted_ += ended_at != 0 ? 1 : 0;
    std::ranges::replace_if(name, [](unsigned char c) { return c < ' '; }, ' ');
    records += cat(static_cast<char>(Record::collective), '\t', submitted_at, '\t',
                   ended_at != 0 ? ended_at : flight_recorder::precise_now(), '\t', name,
                   set != 0 ? cat("\tprocess set=", set) : "",
                   ended_at == 0 ? "\tunfinished=true\n" : "\n");
  }
  return records;
}

}  // namespace hvd
