// Our own batched product for sm_90a. Of a symmetric result it computes one triangle of 64-by-64
// boxes, and stores each with its mirror.
#pragma once

#include "base/backend.hpp"

namespace shardstep::cuda::hopper {

// Null unless this build and device have the kernel, and it takes these operands.
std::unique_ptr<PlannedProduct> plan(int device, const Product& product);

}  // namespace shardstep::cuda::hopper
