// ZeRO's choice of the interval of each tensor that each rank is responsible for.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "base/layout.hpp"

namespace shardstep {

// Rank r has [bounds[r], bounds[r + 1]).
using Bounds = std::vector<std::int64_t>;
using Partition = std::vector<Bounds>;

inline Interval interval_of(const Bounds& bounds, int rank) {
  return {bounds[rank], bounds[rank + 1]};
}

struct ZeroTensor {
  // The rule, the weight's type and the bytes of an element's state.
  using Kind = std::tuple<std::size_t, Scalar, std::int64_t>;

  std::int64_t size;
  Kind kind;
  double work = 0;         // Muon's operations; none under an element-wise rule.
  std::int64_t units = 1;  // How many equal pieces it falls into without cutting a matrix.
};

// Gives each rank an even share of each kind, and cuts as few matrices as that allows.
Partition plan_zero(const std::vector<ZeroTensor>& tensors, int world_size);

}  // namespace shardstep
