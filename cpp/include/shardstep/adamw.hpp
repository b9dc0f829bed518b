// The AdamW rule, with torch.optim.AdamW's formulas and defaults.
#pragma once

#include "shardstep/moments.hpp"

namespace shardstep {

struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;
  bool maximize = false;
  // These two cannot change between steps.
  MomentFormat moments = MomentFormat::kFloat32;
  int master_bits = 32;  // The precision at which a bfloat16 weight is kept: 32, 24 or 16.
  // Decays only those elements that the update does not move away from zero.
  bool cautious_decay = false;

  bool operator==(const AdamW&) const = default;
};

}  // namespace shardstep
