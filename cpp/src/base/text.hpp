// Building error messages.
#pragma once

#include <cstdint>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace shardstep {

template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out.precision(9);
  (out << ... << parts);
  return out.str();
}

// In double quotes, with control characters escaped, so that a name cannot drive a terminal.
std::string quote(std::string_view name);

// The first few in quotes, and how many more there are.
std::string quote_some(const std::vector<std::string>& names);

// As Python prints a tuple.
std::string shape_text(std::span<const std::int64_t> shape);

// In bytes, KiB, MiB, GiB or TiB.
std::string size_text(std::int64_t bytes);

// What a message is about, such as `step: gradient of "w"`. Cheap until it is printed.
struct ErrorLabel {
  std::string_view call;
  std::string_view role;
  const std::string* name = nullptr;
};

std::ostream& operator<<(std::ostream& out, const ErrorLabel& label);

}  // namespace shardstep
