#include "config/text/text_file.h"

#include <fcntl.h>

#include "common/io.h"
#include "common/strings.h"
#include "config/text/values.h"

namespace hvd {
namespace {

void append_utf8(std::string& out, uint32_t code) {
  const int tail = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  constexpr uint32_t kLead[] = {0, 0xc0, 0xe0, 0xf0};
  out += static_cast<char>(kLead[tail] | code >> (6 * tail));
  for (int i = tail - 1; i >= 0; --i) out += static_cast<char>(0x80 | (code >> (6 * i) & 0x3f));
}

// Not iconv, whose UTF-16 module small container images leave out.
std::string from_utf16(const std::string& bytes, bool big_endian) {
  if (bytes.size() % 2 != 0) reject("it looks like UTF-16, but ends in half a character");
  const auto unit = [&](size_t at) -> uint32_t {
    const auto first = static_cast<uint8_t>(bytes[at]);
    const auto second = static_cast<uint8_t>(bytes[at + 1]);
    return big_endian ? first << 8 | second : second << 8 | first;
  };
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 2) {
    uint32_t code = unit(at);
    if (code >= 0xd800 && code < 0xe000) {
      if (code >= 0xdc00 || at + 2 == bytes.size() || unit(at + 2) >> 10 != 0xdc00 >> 10) {
        reject("it looks like UTF-16, but has half a character at byte ", at);
      }
      at += 2;
      code = 0x10000 + ((code & 0x3ff) << 10 | (unit(at) & 0x3ff));
    }
    append_utf8(text, code);
  }
  return text;
}

}  // namespace

std::string normalise_text(std::string bytes) {
  if (bytes.size() >= 2) {
    const bool big_endian = bytes.starts_with("\xfe\xff") || bytes[0] == 0;
    const bool little_endian = bytes.starts_with("\xff\xfe") || bytes[1] == 0;
    if (big_endian || little_endian) bytes = from_utf16(bytes, big_endian);
  }
  if (bytes.find('\0') != std::string::npos) reject("this is not text in UTF-8 or UTF-16");
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  std::string text;
  text.reserve(bytes.size());
  for (size_t i = 0; i < bytes.size(); ++i) {
    // Files that were joined with cat have a mark at the start of each part.
    if ((text.empty() || text.back() == '\n') && bytes.compare(i, 3, kByteOrderMark) == 0) {
      i += kByteOrderMark.size() - 1;
    } else if (bytes[i] != '\r') {
      text += bytes[i];
    } else if (bytes[i + 1] != '\n') {
      text += '\n';
    }
  }
  return text;
}

std::string read_text_file(const std::string& path) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) reject("cannot read ", path, ": ", errno_text(errno));
  errno = 0;
  std::string bytes = read_up_to(file.get(), kMaxFileBytes + 1);
  // The part before a failed read could pass for the whole file.
  if (const int error = errno; error != 0 && error != EINTR) {
    reject("cannot read ", path, ": ", error == EISDIR ? "it is a directory" : errno_text(error));
  }
  if (bytes.size() > kMaxFileBytes) {
    reject(path, " is larger than the limit of ", kMaxFileBytes >> 20, " MiB");
  }
  return explain(path, [&] { return normalise_text(std::move(bytes)); });
}

}  // namespace hvd
