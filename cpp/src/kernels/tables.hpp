// The device-resident tables of a step, each with one row for each trained tensor.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/changes.hpp"
#include "kernels/state_format.hpp"
#include "kernels/view.hpp"

namespace shardstep {

// A weight and its state. State is contiguous, and null where the rule has none.
struct TensorRow {
  View weight{};
  void* extra = nullptr;  // See Master.
  void* moments[kMostMoments]{};
  double* step = nullptr;
  float* lines = nullptr;  // A value for each line of its matrices, over all ranks.
  std::int32_t group = 0;
  StateFormat format{};
  bool whole_quads = true;  // Its state and its logical indices both fall into aligned fours.
  // For Noise. Element i has the logical index origin + indices.offset(i).
  std::uint64_t seed = 0;
  std::int64_t origin = 0;
  View indices{};

  bool operator==(const TensorRow&) const = default;
};

// A running average with decay `beta`, whose complement is rounded from double precision.
struct Average {
  float beta = 0;
  float complement = 1;

  SHARDSTEP_INLINE static Average of(double beta) {
    return {static_cast<float>(beta), static_cast<float>(1 - beta)};
  }
  template <class Math = ExactMath>
  SHARDSTEP_INLINE float mix(float old, float fresh) const {
    return Math::line(beta, old, complement * fresh);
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
  std::uint64_t noise_key = 0;
  // An element decays unless its direction times its weight is below this: 0 for cautious decay.
  float decays_from = -HUGE_VALF;
  float gradient_norm = 0;  // Clipped, and over all ranks.

  SHARDSTEP_INLINE float gradient(float raw) const { return clip.times(raw * unscale); }
  // The weight is then to move against `direction`.
  SHARDSTEP_INLINE float decayed(float weight, float direction) const {
    return direction * weight < decays_from ? weight : weight * decay;
  }

  // Most updates have no loss scale, no extreme clipping and no cautious decay.
  SHARDSTEP_INLINE bool is_plain() const {
    return fabsf(unscale) == 1 && clip.power == 1 && decays_from == -HUGE_VALF;
  }
  // Changes no result of a plain update, but lets the compiler drop the work for those three.
  SHARDSTEP_INLINE void assume_plain() {
    clip = {clip.rest * unscale, 1};
    unscale = 1;
    decays_from = -HUGE_VALF;
  }
  bool operator==(const Update&) const = default;
};

struct Tables {
  const View* gradients = nullptr;
  const TensorRow* tensors = nullptr;
  const Update* updates = nullptr;
  Tracking tracking{};
};

// Tracks the weights that a step leaves alone. The chunks' items are tensors.
struct WeighArgs {
  Chunks chunks;
  Tables tables;
};

// For the kernel that serves every element-wise rule. The chunks' items are tensors, which all
// have that format.
struct ElementwiseArgs {
  std::size_t rule;  // Its index in Rule.
  StateFormat format;
  Chunks chunks;
  Tables tables;
};

}  // namespace shardstep
