// A strip's results, rounded to 16 bits. They wait in registers, and are stored a box at a time
// while the tensor cores work on the next strip.
#pragma once

#include "hopper/stages.cuh"

namespace shardstep::cuda::hopper {

struct Strip {
  Corner corner;
  int boxes;
};

struct HeldStrip {
  static constexpr int kPairsPerBox = 16;

  __device__ static bool leads() { return threadIdx.x % 128 == 0; }
  __device__ Address buffer(int index) const {
    return shared.epilogue(consumer) + index * kBoxBytes;
  }

  // A warp has 16 of a box's rows, and moves 16 of their columns at once. This is where its lane's
  // row of eight lies in the swizzled box, or in the box's transpose.
  __device__ static Address place(int sixteen, bool transposed) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned down = threadIdx.x / 32 % 4 * 2 + lane / 8 % 2;
    const unsigned across = 2 * sixteen + lane / 16;
    const unsigned row = 8 * (transposed ? across : down) + lane % 8;
    return row * kRowBytes + ((transposed ? down : across) ^ lane % 8) * 16;
  }

  __device__ void wait_for_buffers() const {
    if (leads()) wait_until_boxes_are_read();
    sync_warpgroup(consumer);
  }

  // It also stores the box's mirror, if one square of side `span` on the diagonal holds both.
  template <int kIndex>
  __device__ __forceinline__ void store(const CUtensorMap& matrix, int span) const {
    if (kIndex >= strip.boxes) return;
    const Corner at{strip.corner.col + kIndex * kBox, strip.corner.row, strip.corner.matrix};
    const bool mirrored = (at.col ^ at.row) < span && at.col != at.row;
    wait_for_buffers();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t* four = pairs + kIndex * kPairsPerBox + 4 * i;
      store_fragments(buffer(0) + place(i, false), four);
      if (mirrored) store_fragments_transposed(buffer(1) + place(i, true), four);
    }
    fence_for_copies();
    sync_warpgroup(consumer);
    if (leads()) {
      store_box(matrix, at, buffer(0));
      if (mirrored) store_box(matrix, {at.row, at.col, at.matrix}, buffer(1));
    }
  }

  // After each of the next strip's first kTileBoxes steps.
  __device__ __forceinline__ void store(int step, const CUtensorMap& matrix, int span) const {
    if (step == 0) store<0>(matrix, span);
    if (step == 1) store<1>(matrix, span);
    if (step == 2) store<2>(matrix, span);
    if (step == 3) store<3>(matrix, span);
  }

  // After the last strip.
  __device__ __forceinline__ void finish(const CUtensorMap& matrix, int span) const {
#pragma unroll
    for (int step = 0; step < kTileBoxes; ++step) store(step, matrix, span);
    if (leads()) wait_until_boxes_are_stored();
  }

  Shared shared;
  int consumer;
  Strip strip{};
  std::uint32_t pairs[kTileBoxes * kPairsPerBox]{};  // In the order of the sums.
};

}  // namespace shardstep::cuda::hopper
