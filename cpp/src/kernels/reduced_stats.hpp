// What the ranks combine before the guard decides.
#pragma once

#include <cstdint>

#include "kernels/norms.hpp"

namespace shardstep {

// One array in three parts. `squares` is summed over the ranks. The rest is combined by its
// maximum, as integers, since a maximum of floats may drop a NaN.
struct ReducedStats {
  std::int64_t* data = nullptr;
  std::int64_t tensors = 0;

  // The bits of a double, and of a float.
  SHARDSTEP_INLINE std::int64_t& squares(std::int64_t i) const { return data[i]; }
  SHARDSTEP_INLINE std::int64_t& peak(std::int64_t i) const { return data[tensors + i]; }
  // A flag for each tensor that has a gradient, then the two below.
  SHARDSTEP_INLINE std::int64_t& flag(std::int64_t i) const { return data[2 * tensors + i]; }
  SHARDSTEP_INLINE bool any_gradient() const { return flag(tensors) != 0; }
  SHARDSTEP_INLINE bool skip_requested() const { return flag(tensors + 1) != 0; }
  // A summary of what must be the same on all ranks, then its complement, whose maximum is the
  // complement of the summaries' minimum.
  SHARDSTEP_INLINE std::int64_t* summary() const { return data + 3 * tensors + 2; }
  SHARDSTEP_INLINE bool mismatched() const { return summary()[0] != ~summary()[1]; }
  SHARDSTEP_INLINE std::int64_t size() const { return 3 * tensors + 4; }

  SHARDSTEP_INLINE Magnitude magnitude(std::int64_t i) const {
    return {cast_bits<double>(squares(i)), float_of(static_cast<std::uint32_t>(peak(i)))};
  }
};

struct StatFlag {
  bool flag = false;
  bool counts = true;  // False where another rank speaks for the same elements.

  bool operator==(const StatFlag&) const = default;
};

struct PackStatsArgs {
  ReducedStats reduced;
  const Magnitude* magnitudes;
  const StatFlag* flags;      // One for each flag.
  std::int64_t summary;       // Without the count.
  const std::int64_t* count;  // Of the open window, if any.
};

SHARDSTEP_INLINE void pack_stat(const PackStatsArgs& args, std::int64_t i) {
  args.reduced.flag(i) = args.flags[i].flag ? 1 : 0;
  if (i == 0) {
    args.reduced.summary()[0] = args.summary ^ (args.count != nullptr ? ~*args.count : 0);
    args.reduced.summary()[1] = ~args.reduced.summary()[0];
  }
  if (i >= args.reduced.tensors) return;
  const Magnitude own = args.magnitudes[i];
  const bool finite = is_finite(own.squares);
  const double share = args.flags[i].counts ? own.squares : 0.0;
  args.reduced.squares(i) =
      cast_bits<std::int64_t>(finite ? share : double{float_of(kInfinityBits)});
  args.reduced.peak(i) = finite ? bits_of(own.peak) : 0;
}

}  // namespace shardstep
