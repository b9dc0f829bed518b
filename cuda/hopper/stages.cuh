// A block's shared memory, through which its operands and results pass.
#pragma once

#include "hopper/ptx.cuh"
#include "hopper/shapes.hpp"

namespace shardstep::cuda::hopper {

__device__ inline int strip_of(int consumer) {
  return consumer == 0 ? rank_in_cluster() : kTileBoxes - 1 - rank_in_cluster();
}

inline constexpr int kStages = 4;
inline constexpr int kStageBytes = (kConsumers + kTileBoxes) * kBoxBytes;

// A ring of stages, each with one step's boxes; two boxes for each consumer's epilogue; barriers.
struct Shared {
  static constexpr int kEpilogues = kStages * kStageBytes;
  static constexpr int kBarriers = kEpilogues + kConsumers * 2 * kBoxBytes;
  static constexpr int kAlignment = 1024;  // Of the swizzle's pattern.
  static constexpr int kBytes = kAlignment + kBarriers + 8 * (2 * kStages + kConsumers);

  Address base;

  __device__ Address a(int stage, int consumer) const {
    return base + stage * kStageBytes + consumer * kBoxBytes;
  }
  __device__ Address b(int stage, int box = 0) const { return a(stage, kConsumers + box); }
  __device__ Address epilogue(int consumer) const {
    return base + kEpilogues + consumer * 2 * kBoxBytes;
  }
  __device__ Barrier filled(int stage) const { return {base + kBarriers + 8 * stage}; }
  __device__ Barrier emptied(int stage) const { return filled(kStages + stage); }
  __device__ Barrier fetched(int consumer) const { return filled(2 * kStages + consumer); }
};

// A place in the ring, which counts on from tile to tile.
struct Turn {
  std::uint32_t count = 0;

  __device__ int stage() const { return static_cast<int>(count % kStages); }
  __device__ std::uint32_t parity() const { return count / kStages % 2; }
};

}  // namespace shardstep::cuda::hopper
