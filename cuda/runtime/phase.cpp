// NVTX is headers alone, and does nothing unless a profiler has asked for it.
#include <nvtx3/nvToolsExt.h>

#include "base/backend.hpp"

namespace shardstep::cuda {

void push_range(const char* name) { nvtxRangePushA(name); }

void pop_range() { nvtxRangePop(); }

}  // namespace shardstep::cuda
