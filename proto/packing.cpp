#include "proto/packing.h"

#include <zlib.h>

#include "common/wire.h"
#include "proto/frames.h"

namespace hvd {
namespace {

// Below this, setting zlib up costs more than the bytes do.
constexpr size_t kMinDeflateBytes = 2048;

}  // namespace

// The result is the frame's length and its deflated bytes, or zero and the frame itself.
std::string pack_frame(std::string_view frame) {
  std::string packed;
  const bool deflates = frame.size() >= kMinDeflateBytes;
  WireWriter(packed).number(deflates ? frame.size() : 0);
  if (!deflates) return packed.append(frame);
  const size_t start = packed.size();
  uLongf size = ::compressBound(frame.size());
  packed.resize(start + size);
  if (::compress(reinterpret_cast<Bytef*>(&packed[start]), &size,
                 reinterpret_cast<const Bytef*>(frame.data()), frame.size()) != Z_OK) {
    fail(ErrorKind::system, "there is no memory to compress a table of the ranks");
  }
  packed.resize(start + size);
  return packed;
}

std::string unpack_frame(std::string_view packed) {
  WireReader in(packed);
  const uint64_t expected = in.number();
  if (expected == 0) return std::string(in.rest());
  if (expected > kLengthBytes + frames::kMaxFrameBytes) {
    fail(ErrorKind::system, "the table of the ranks has ", expected, " bytes, and the limit is ",
         frames::kMaxFrameBytes);
  }
  std::string frame(expected, '\0');
  uLongf size = expected;
  const int result =
      ::uncompress(reinterpret_cast<Bytef*>(frame.data()), &size,
                   reinterpret_cast<const Bytef*>(in.rest().data()), in.rest().size());
  if (result != Z_OK || size != expected) fail(ErrorKind::system, "received a damaged frame");
  return frame;
}

}  // namespace hvd
