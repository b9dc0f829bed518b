// The head's first product for sm_90a, whose float32 logits never leave the registers.
#pragma once

#include "base/backend.hpp"

namespace shardstep::cuda::hopper {

// The device must have sm_90a's code, and the operands 16 bits.
void fused_logits(int device, const FusedLogits& args, Stream stream);

}  // namespace shardstep::cuda::hopper
