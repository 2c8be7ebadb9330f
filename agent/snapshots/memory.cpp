#include "agent/snapshots/memory.h"

#include <algorithm>

#include "common/error.h"
#include "common/io.h"
#include "common/resource_limits.h"

namespace hvd::snapshots {
namespace {

// A part's size may vary a little from save to save, and a worker must map a resized buffer again.
constexpr uint64_t kGranule = uint64_t{1} << 20;

// One for a save, and three for the snapshots that its coordinator keeps.
constexpr size_t kMaxBuffersOfName = 4;
// A buffer that a fault has made necessary is freed after this many saves without it. Each write to
// the disk may need it too, and its page faults cost as much as tens of saves, so this is long.
constexpr int kMaxIdleSaves = 1000;

bool is_spare(const std::shared_ptr<Buffer>& buffer) {
  return buffer.use_count() == 1;
}

void resize(const Fd& file, uint64_t size) {
  if (::ftruncate(file.get(), static_cast<off_t>(size)) == 0) return;
  fail(ErrorKind::system, "cannot keep ", size,
       " bytes of a snapshot in memory: ", write_error_text(errno));
}

void free_spares_if(std::vector<std::shared_ptr<Buffer>>& buffers,
                    const std::function<bool(const Buffer&)>& is_unwanted) {
  std::erase_if(buffers, [&](const std::shared_ptr<Buffer>& buffer) {
    if (!is_spare(buffer) || !is_unwanted(*buffer)) return false;
    // A worker's mapping would otherwise keep the pages.
    resize(buffer->file, 0);
    return true;
  });
}

}  // namespace

void Memory::allocate(const std::string& directory, Part& part, const std::set<uint64_t>& keep) {
  retain(directory, part.number, keep);
  const std::scoped_lock lock(mutex_);
  part.buffer = take_buffer(part.name, part.size);
}

void Memory::add(const std::string& directory, Part part) {
  const std::scoped_lock lock(mutex_);
  std::vector<Part>& parts = series_[directory];
  std::erase_if(parts, [&](const Part& old) { return old.id == part.id && old.name == part.name; });
  parts.push_back(std::move(part));
}

void Memory::retain(const std::string& directory, uint64_t number, const std::set<uint64_t>& keep) {
  const std::scoped_lock lock(mutex_);
  const auto series = series_.find(directory);
  if (series == series_.end()) return;
  const auto is_outdated = [&](const Part& part) {
    return part.number < number && !keep.contains(part.number);
  };
  if (std::erase_if(series->second, is_outdated) > 0) free_spare_buffers();
}

void Memory::forget(const std::string& directory) {
  const std::scoped_lock lock(mutex_);
  series_.erase(directory);
  free_spare_buffers();
}

std::vector<Part> Memory::parts(const std::string& directory, uint64_t first_held,
                                uint64_t last_held) const {
  const std::scoped_lock lock(mutex_);
  const auto series = series_.find(directory);
  if (series == series_.end()) return {};
  std::vector<Part> parts = series->second;
  for (Part& part : parts) {
    if (part.number < first_held || part.number > last_held) part.buffer.reset();
  }
  return parts;
}

std::optional<Part> Memory::find(const std::string& directory, const std::string& id,
                                 const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  const auto series = series_.find(directory);
  if (series == series_.end()) return std::nullopt;
  for (const Part& part : series->second) {
    if (part.id == id && part.name == name) return part;
  }
  return std::nullopt;
}

std::vector<std::string> Memory::directories() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> names;
  names.reserve(series_.size());
  for (const auto& [directory, parts] : series_) names.push_back(directory);
  return names;
}

uint64_t Memory::capacity() const {
  const std::scoped_lock lock(mutex_);
  uint64_t sum = 0;
  for (const auto& [name, buffers] : buffers_) {
    for (const auto& buffer : buffers) sum += buffer->capacity;
  }
  return sum;
}

// A name gets another buffer only while all that it has are in use, which bounds the memory.
std::shared_ptr<Buffer> Memory::take_buffer(const std::string& name, uint64_t size) {
  const uint64_t capacity = (size / kGranule + 1) * kGranule;
  const auto misfit = [capacity](const std::shared_ptr<Buffer>& buffer) {
    return std::max(buffer->capacity, capacity) - std::min(buffer->capacity, capacity);
  };
  std::vector<std::shared_ptr<Buffer>>& buffers = buffers_[name];
  // A flush in the middle of training may have made more.
  const auto in_use = static_cast<size_t>(std::ranges::count_if(buffers, std::not_fn(is_spare)));
  const size_t wanted = kMaxBuffersOfName * std::max<size_t>(series_.size(), 1);
  size_t surplus = buffers.size() - std::min(buffers.size(), std::max(wanted, in_use + 1));
  for (const auto& buffer : buffers)
    buffer->idle_saves = is_spare(buffer) ? buffer->idle_saves + 1 : 0;
  free_spares_if(buffers, [&surplus](const Buffer& buffer) {
    if (surplus == 0) return buffer.idle_saves > kMaxIdleSaves;
    --surplus;
    return true;
  });
  const auto best = std::ranges::min_element(
      buffers, {}, [&](const auto& each) { return std::pair(!is_spare(each), misfit(each)); });
  if (best == buffers.end() || !is_spare(*best)) {
    return buffers.emplace_back(
        std::make_shared<Buffer>(Buffer{sparse_memory_file(capacity), capacity}));
  }
  if ((*best)->capacity < capacity || misfit(*best) > kGranule) {
    resize((*best)->file, capacity);
    (*best)->capacity = capacity;
  }
  (*best)->idle_saves = 0;
  return *best;
}

// A name that no part has any more belongs to a rank that has moved to another host.
void Memory::free_spare_buffers() {
  for (auto& [name, buffers] : buffers_) {
    if (std::ranges::all_of(buffers, is_spare))
      free_spares_if(buffers, [](const Buffer& /*buffer*/) { return true; });
  }
  std::erase_if(buffers_, [](const auto& entry) { return entry.second.empty(); });
}

void read_blocks(int file, uint64_t offset, uint64_t size, size_t block_bytes,
                 const std::function<void(std::string_view)>& take) {
  std::string block(std::min<uint64_t>(size, block_bytes), '\0');
  for (const uint64_t end = offset + size; offset < end; offset += block.size()) {
    block.resize(std::min<uint64_t>(block.size(), end - offset));
    if (::pread(file, block.data(), block.size(), offset) != std::ssize(block)) {
      fail(ErrorKind::system, "a snapshot's part is shorter than it was said to be");
    }
    take(block);
  }
}

Fd sparse_memory_file(uint64_t size) {
  Fd file = private_memory_file("hvdrun-snapshot");
  resize(file, size);
  return file;
}

}  // namespace hvd::snapshots
