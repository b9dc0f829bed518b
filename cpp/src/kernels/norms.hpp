// Sums of squares: one partial for each chunk, then one total for each item.
#pragma once

#include <cstdint>

#include "kernels/view.hpp"
#include "kernels/window.hpp"

namespace shardstep {

// Double precision holds the square of any float32, so `squares` is finite exactly when every
// value was. `peak` means something only then.
struct alignas(16) Magnitude {
  double squares = 0;
  float peak = 0;
  float padding = 0;  // As in Update.

  SHARDSTEP_INLINE void merge(const Magnitude& other) {
    squares += other.squares;
    peak = other.peak > peak ? other.peak : peak;
  }
};

// partials[c] is the magnitude of chunk c of gradients[item] * unscale, or zero if that is absent.
struct MeasureArgs {
  Chunks chunks{};
  const View* gradients = nullptr;  // Null if every chunk lies in `only`.
  Unscale unscale{};
  Magnitude* partials = nullptr;
  View only{};

  SHARDSTEP_INLINE View gradient_of(const Chunk& chunk) const {
    return gradients != nullptr ? gradients[chunk.item] : only;
  }
};

// totals[i] merges partials[bounds[i]] to partials[bounds[i + 1] - 1].
struct FoldArgs {
  const Magnitude* partials;
  const std::int64_t* bounds;
  std::int64_t items;
  Magnitude* totals;
};

}  // namespace shardstep
