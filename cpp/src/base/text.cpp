#include "base/text.hpp"

#include <algorithm>
#include <iomanip>

namespace shardstep {

std::string quote(std::string_view name) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string out = "\"";
  unsigned previous = 0;
  for (const char c : name) {
    const unsigned byte = static_cast<unsigned char>(c);
    // UTF-8 spells the controls U+0080 to U+009F as 0xC2 and then the code itself.
    const bool wide_control = previous == 0xC2 && byte >= 0x80 && byte < 0xA0;
    if (wide_control) out.pop_back();
    if (wide_control || byte < 0x20 || byte == 0x7F) {
      out += {'\\', 'x', kDigits[byte >> 4U], kDigits[byte & 15U]};
    } else {
      out += c;
    }
    previous = byte;
  }
  return out + '"';
}

std::string quote_some(const std::vector<std::string>& names) {
  constexpr std::size_t kMost = 8;
  std::string text;
  for (std::size_t i = 0; i < std::min(names.size(), kMost); ++i) {
    text += (i == 0 ? "" : ", ") + quote(names[i]);
  }
  return names.size() > kMost ? cat(text, " and ", names.size() - kMost, " more") : text;
}

std::string shape_text(std::span<const std::int64_t> shape) {
  std::string out;
  for (const std::int64_t size : shape) out += (out.empty() ? "" : ", ") + std::to_string(size);
  return "(" + out + (shape.size() == 1 ? ",)" : ")");
}

std::string size_text(std::int64_t bytes) {
  if (bytes < 1024) return cat(bytes, " bytes");
  auto count = static_cast<double>(bytes) / 1024;
  std::string_view units = "KMGT";
  for (; count >= 1024 && units.size() > 1; units.remove_prefix(1)) count /= 1024;
  return cat(std::fixed, std::setprecision(1), count, " ", units.front(), "iB");
}

std::ostream& operator<<(std::ostream& out, const ErrorLabel& label) {
  out << label.call << ": " << label.role;
  if (label.name != nullptr) out << ' ' << quote(*label.name);
  return out;
}

}  // namespace shardstep
