// One thread's share of the tracked norms. Kernels are compiled with it and without.
#pragma once

#include "step/access.cuh"
#include "step/norms.cuh"

namespace shardstep::cuda {

template <bool kTracks>
class ChangeSums {
 public:
  // Sets one of the weights, and notes what has become of it once it is rounded.
  template <class Quad>
  __device__ void set(Quad& weights, int lane, float master, Noise noise) {
    const float before = weights.get(lane);
    weights.set(lane, master, noise);
    if constexpr (kTracks) add(before, weights.get(lane));
  }

  __device__ void add(float before, float after) {
    update_ = fmaf(after - before, after - before, update_);
    weight_ = fmaf(after, after, weight_);
  }

  // Every thread of the block calls it.
  __device__ void submit(const Tracking& tracking, std::int32_t tensor) {
    if constexpr (kTracks) {
      block_sums(update_, weight_);
      if (threadIdx.x != 0) return;
      Change& total = tracking.totals[tracking.places[tensor]];
      atomicAdd(&total.update, double{update_});
      atomicAdd(&total.weight, double{weight_});
    }
  }

 private:
  float update_ = 0;
  float weight_ = 0;
};

}  // namespace shardstep::cuda
