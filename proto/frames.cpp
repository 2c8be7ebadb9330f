#include "proto/frames.h"

#include <tuple>
#include <type_traits>

#include "common/wire.h"

namespace hvd::frames {
namespace {

// Returns a frame's fields in wire order, for writing and reading alike.
template <typename T>
auto fields(T& f) {
  using Type = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Type, Join>) {
    return std::tie(f.version, f.worker, f.commit_state.commit, f.commit_state.intact);
  } else if constexpr (std::is_same_v<Type, Abort> || std::is_same_v<Type, Dismissal> ||
                       std::is_same_v<Type, Fatal>) {
    return std::tie(f.reason);
  } else if constexpr (std::is_same_v<Type, Assignment>) {
    return std::tie(f.generation, f.secret, f.rank, f.local_rank, f.local_size, f.cross_rank,
                    f.cross_size, f.host_names, f.host_of_rank, f.interfaces, f.first_port,
                    f.last_port, f.elastic, f.synchronise, f.commit);
  } else if constexpr (std::is_same_v<Type, Contribution>) {
    return std::tie(f.data);
  } else if constexpr (std::is_same_v<Type, Gathered>) {
    return std::tie(f.by_rank);
  } else if constexpr (std::is_same_v<Type, PeerLost>) {
    return std::tie(f.rank, f.network_failure);
  } else if constexpr (std::is_same_v<Type, Stalled>) {
    return std::tie(f.fatal);
  } else if constexpr (std::is_same_v<Type, Notice>) {
    return std::tie(f.changes);
  } else {
    static_assert(std::is_empty_v<Type>);
    return std::tie();
  }
}

template <typename T>
void put(WireWriter& out, const T& value) {
  if constexpr (std::is_integral_v<T>) {
    out.number(static_cast<uint64_t>(value));
  } else if constexpr (std::is_same_v<T, std::string>) {
    out.bytes(value);
  } else {
    out.number(value.size());
    for (const auto& item : value) put(out, item);
  }
}

template <typename T>
void get(WireReader& in, T& value) {
  if constexpr (std::is_same_v<T, int>) {
    value = in.index();
  } else if constexpr (std::is_same_v<T, bool>) {
    value = in.number() != 0;
  } else if constexpr (std::is_same_v<T, uint64_t>) {
    value = in.number();
  } else if constexpr (std::is_same_v<T, std::string>) {
    value = in.bytes();
  } else {
    value.resize(in.count());
    for (auto& item : value) get(in, item);
  }
}

template <size_t Index = 0>
Frame read_frame(uint64_t type, WireReader& in) {
  if constexpr (Index == std::variant_size_v<Frame>) {
    fail(ErrorKind::system, "received a frame of unknown type ", type);
  } else {
    if (type != Index) return read_frame<Index + 1>(type, in);
    std::variant_alternative_t<Index, Frame> frame;
    if constexpr (std::is_same_v<decltype(frame), Join>) {
      // Another version may have other fields after the version number.
      if (WireReader ahead = in; ahead.index() != kVersion) return Join{.version = in.index()};
    }
    std::apply([&](auto&... field) { (get(in, field), ...); }, fields(frame));
    return frame;
  }
}

}  // namespace

std::string encode(const Frame& frame) {
  std::string bytes;
  WireWriter out(bytes);
  out.number(frame.index());
  const auto put_all = [&](const auto&... field) { (put(out, field), ...); };
  std::visit([&](const auto& typed) { std::apply(put_all, fields(typed)); }, frame);
  return with_length(bytes);
}

std::optional<Frame> Decoder::next() {
  const auto bytes = first_with_length(buffer_, kMaxFrameBytes);
  if (!bytes) return std::nullopt;
  WireReader in(*bytes);
  const uint64_t type = in.number();
  Frame frame = read_frame(type, in);
  buffer_.erase(0, kLengthBytes + bytes->size());
  return frame;
}

}  // namespace hvd::frames
