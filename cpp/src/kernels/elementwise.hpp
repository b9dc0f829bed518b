// The one kernel that serves every element-wise rule.
#pragma once

#include <cstddef>

#include "kernels/tables.hpp"

namespace shardstep {

// One element's moments, in the order that its rule lists them. Those after `kept` are not stored.
struct Moments {
  float first;
  float second;
  float third;
  int kept;
};

// The chunks' items are tensors.
struct ElementwiseArgs {
  std::size_t rule;  // Its index in Rule.
  Chunks chunks;
  Tables tables;
};

}  // namespace shardstep
