// Options from Python values. Types are checked here, and ranges by the library.
#pragma once

#include <optional>
#include <string>

#include "bindings.hpp"

namespace shardstep::python {

// Both read a dict under torch's keys, in which a key that is missing keeps its default.
// Without an `algorithm` the group is frozen.
Rule rule_from(const char* call, const std::optional<std::string>& algorithm,
               const py::dict& options, std::int64_t group = -1);
GuardOptions guard_from(const char* call, const py::dict& options);

}  // namespace shardstep::python
