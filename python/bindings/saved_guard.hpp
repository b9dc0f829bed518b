// The guard's options and counters under the names of Python's SavedGuard.
#pragma once

#include "bindings.hpp"

namespace shardstep::python {

// It has the dynamic scale and the recent norms only if `options` use them.
py::dict fields_of(const GuardOptions& options, const Progress& progress);

// `saved` is a SavedGuard. Unless it has a dynamic scale, the result has `scale`.
Progress progress_from(const py::object& saved, DynamicScale scale = {});

}  // namespace shardstep::python
