// A window's count, which stays on the device.
#pragma once

#include <cstdint>

#include "kernels/scalar.hpp"

namespace shardstep {

struct CountArgs {
  std::int64_t* total;
  bool first;             // The total starts from zero.
  std::int64_t constant;  // Added, as is whichever of the next two is not null.
  const std::int32_t* narrow;
  const std::int64_t* wide;
};

// A negative count from the device cannot be refused, so it spoils the total for good, even when
// the ranks' are summed, and the step is skipped as empty.
inline constexpr std::int64_t kSpoiledCount = -(std::int64_t{1} << 48);

SHARDSTEP_INLINE void count_in(const CountArgs& args) {
  const std::int64_t old = args.first ? 0 : *args.total;
  std::int64_t added = args.constant;
  if (args.narrow != nullptr) added += *args.narrow;
  if (args.wide != nullptr) added += *args.wide;
  *args.total = old < 0 || added < 0 ? kSpoiledCount : old + added;
}

// What gradients are multiplied by: one over the loss scale, and over a window's count.
struct Unscale {
  float factor = 1;
  const std::int64_t* count = nullptr;
  const float* dynamic_scale = nullptr;

  SHARDSTEP_INLINE bool empty() const { return count != nullptr && *count <= 0; }
  SHARDSTEP_INLINE float value() const {
    const float unscale = dynamic_scale != nullptr ? factor / *dynamic_scale : factor;
    if (count == nullptr || *count <= 0) return unscale;
    return static_cast<float>(unscale / static_cast<double>(*count));
  }
  bool operator==(const Unscale&) const = default;
};

}  // namespace shardstep
