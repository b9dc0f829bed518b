// What `track_norms` sums while the update kernels write the weights.
#pragma once

#include <cstdint>

namespace shardstep {

// Sums of squares over one tensor's master weights.
struct Change {
  double update = 0;
  double weight = 0;
};

// Tasks add to it in any order. That changes only bits which the report rounds away.
struct Tracking {
  Change* totals = nullptr;              // Null if nothing is tracked.
  const std::int32_t* places = nullptr;  // Each tensor's among the totals.
};

}  // namespace shardstep
