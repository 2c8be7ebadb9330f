#include "config/text/text_file.h"

#include <fcntl.h>
#include <unicode/ucnv.h>
#include <unicode/unistr.h>

#include "common/io.h"
#include "config/text/values.h"

// ICU converts between Unicode's encodings without tables. This empty stub takes the place of its
// 30 MB of data, which the linker and scripts/lib/bundle.py then leave out.
extern "C" [[gnu::visibility("default")]] const double U_ICUDATA_ENTRY_POINT[16] = {};

namespace hvd {

std::string normalise_text(const std::string& bytes) {
  const auto size = static_cast<int32_t>(bytes.size());
  UErrorCode status = U_ZERO_ERROR;
  std::string decoded;
  icu::UnicodeString(bytes.data(), size,
                     ucnv_detectUnicodeSignature(bytes.data(), size, nullptr, &status))
      .toUTF8String(decoded);
  if (decoded.find('\0') != std::string::npos) {
    reject("this is not text in UTF-8, or in UTF-16 with a byte-order mark");
  }
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  std::string text;
  text.reserve(decoded.size());
  for (size_t i = 0; i < decoded.size(); ++i) {
    // Files that were joined with cat have a mark at the start of each part.
    if ((text.empty() || text.back() == '\n') && decoded.compare(i, 3, kByteOrderMark) == 0) {
      i += kByteOrderMark.size() - 1;
    } else if (decoded[i] != '\r') {
      text += decoded[i];
    } else if (decoded[i + 1] != '\n') {
      text += '\n';
    }
  }
  return text;
}

std::string read_text_file(const std::string& path) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) reject("cannot read ", path, ": ", errno_text(errno));
  errno = 0;
  const std::string bytes = read_up_to(file.get(), kMaxFileBytes + 1);
  // The part before a failed read could pass for the whole file.
  if (const int error = errno; error != 0 && error != EINTR) {
    reject("cannot read ", path, ": ", error == EISDIR ? "it is a directory" : errno_text(error));
  }
  if (bytes.size() > kMaxFileBytes) {
    reject(path, " is larger than the limit of ", kMaxFileBytes >> 20, " MiB");
  }
  return prefix_errors(path, [&] { return normalise_text(bytes); });
}

}  // namespace hvd
