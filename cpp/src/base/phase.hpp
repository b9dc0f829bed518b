// Names the work that is queued while it lives, for a profiler that reads NVTX ranges.
#pragma once

#include "base/backend.hpp"

namespace shardstep {

class Phase : NonCopyable {
 public:
  explicit Phase(const char* name) { cuda::push_range(name); }
  ~Phase() { cuda::pop_range(); }
};

}  // namespace shardstep
