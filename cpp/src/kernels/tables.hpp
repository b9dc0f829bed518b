// The device-resident tables of a step, each with one row for each trained tensor.
#pragma once

#include <cstdint>

#include "kernels/view.hpp"

namespace shardstep {

inline constexpr int kMostMoments = 3;

// A weight and its state. State is contiguous, and null where the rule has none.
struct TensorRow {
  View weight{};
  void* extra = nullptr;  // See Master.
  float* moments[kMostMoments]{};
  std::int64_t* step = nullptr;
  std::int32_t group = 0;

  SHARDSTEP_INLINE int moments_kept() const {
    return moments[2] != nullptr ? 3 : moments[1] != nullptr ? 2 : moments[0] != nullptr ? 1 : 0;
  }
  bool operator==(const TensorRow&) const = default;
};

// A running average with decay `beta`, whose complement is rounded from double precision.
struct Average {
  float beta = 0;
  float complement = 1;

  static Average of(double beta) {
    return {static_cast<float>(beta), static_cast<float>(1 - beta)};
  }
  SHARDSTEP_INLINE float mix(float old, float fresh) const {
    return beta * old + complement * fresh;
  }
  bool operator==(const Average&) const = default;
};

// Every coefficient of one tensor's update. The guard writes it on the device and the update
// kernels read it there, which is why the host never waits for the decision.
struct alignas(16) Update {
  Factor clip{};
  float unscale = 1;  // Negative to maximise.
  float decay = 1;    // 1 - lr * weight_decay.
  Average first{};
  Average second{};
  float rate = 0;        // lr, over the first bias correction.
  float correction = 1;  // One over the square root of the second bias correction.
  float eps = 0;
  bool nesterov = false;
  bool active = false;
  std::uint16_t padding = 0;  // Kernels load it with the rest, so it is written too.

  SHARDSTEP_INLINE float gradient(float raw) const { return clip.times(raw * unscale); }
  bool operator==(const Update&) const = default;
};

struct Tables {
  const View* gradients = nullptr;
  const TensorRow* tensors = nullptr;
  const Update* updates = nullptr;
};

// One element's moments, in the order that its rule lists them. Those after `kept` are not stored.
struct Moments {
  float first;
  float second;
  float third;
  int kept;
};

// For the kernel that serves every element-wise rule. The chunks' items are tensors.
struct ElementwiseArgs {
  std::size_t rule;  // Its index in Rule.
  Chunks chunks;
  Tables tables;
};

}  // namespace shardstep
