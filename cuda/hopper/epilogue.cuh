// What happens around a strip's sums. The tensor cores wait only while the sums are scaled and
// rounded into other registers. Those are stored during the next strip's first steps, and then
// take in that strip's part of c.
#pragma once

#include <cuda_fp16.h>

#include "hopper/job.cuh"
#include "hopper/wgmma.cuh"

namespace shardstep::cuda::hopper {

struct Strip {
  Corner corner;
  int boxes;
};

class Epilogue {
 public:
  // A main loop must have this many steps, and call `advance` after each.
  static constexpr int kSteps = 8;

  __device__ Epilogue(const Job& job, Shared shared, int consumer)
      : job_(job), shared_(shared), consumer_(consumer) {}

  __device__ __forceinline__ void advance(int step, const Strip& next) {
    if (step >= kSteps) return;
    if (step == 0) store<0>();
    if (step == 1) store<1>();
    if (step == 2) store<2>();
    if (step == 3) store<3>();
    if (job_.beta == 0) return;
    if (step == 4) ask_for_c(next, 0);
    if (step == 5) {
      take_c<0>();
      ask_for_c(next, 2);
    }
    if (step == 7) take_c<2>();
  }

  template <int kBoxes>
  __device__ __forceinline__ void hold(const GradAccumulator& sums, const Strip& strip) {
    const auto round = [&](auto added) {
#pragma unroll
      for (int i = 0; i < kBoxes * kPairsPerBox; ++i) {
        const float2 c = added(i);
        const __half2_raw pair = __floats2half2_rn(fmaf(job_.alpha, sums[2 * i], c.x),
                                                   fmaf(job_.alpha, sums[2 * i + 1], c.y));
        memcpy(&held_[i], &pair, sizeof pair);
      }
    };
    if (job_.beta == 0) {
      round([](int) { return float2{}; });
    } else {
      round([&](int i) {
        __half2_raw pair;
        memcpy(&pair, &held_[i], sizeof pair);
        const float2 c = __half22float2(pair);
        return float2{job_.beta * c.x, job_.beta * c.y};
      });
    }
    strip_ = strip;
  }

  // After the last strip.
  __device__ __forceinline__ void finish() {
    store<0>();
    store<1>();
    store<2>();
    store<3>();
    if (leads()) wait_until_boxes_are_stored();
  }

 private:
  static constexpr int kPairsPerBox = 16;

  __device__ static bool leads() { return threadIdx.x % 128 == 0; }
  __device__ Address buffer(int index) const {
    return shared_.epilogue(consumer_) + index * kBoxBytes;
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
    sync_warpgroup(consumer_);
  }

  template <int kIndex>
  __device__ __forceinline__ void store() {
    if (kIndex >= strip_.boxes) return;
    const Corner at{strip_.corner.col + kIndex * kBox, strip_.corner.row, strip_.corner.matrix};
    const bool mirrored = job_.symmetric && at.col != at.row;
    wait_for_buffers();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t* pairs = held_ + kIndex * kPairsPerBox + 4 * i;
      store_fragments(buffer(0) + place(i, false), pairs);
      if (mirrored) store_fragments_transposed(buffer(1) + place(i, true), pairs);
    }
    fence_for_copies();
    sync_warpgroup(consumer_);
    if (leads()) {
      store_box(job_.d, at, buffer(0));
      if (mirrored) store_box(job_.d, {at.row, at.col, at.matrix}, buffer(1));
    }
  }

  __device__ void ask_for_c(const Strip& strip, int first) const {
    fence_for_copies();
    wait_for_buffers();
    if (!leads()) return;
    const int count = max(min(strip.boxes - first, 2), 0);
    shared_.fetched(consumer_).arrive_expecting(count * kBoxBytes);
    for (int i = 0; i < count; ++i) {
      const Corner at{strip.corner.col + (first + i) * kBox, strip.corner.row, strip.corner.matrix};
      load_box(buffer(i), job_.c, at, shared_.fetched(consumer_));
    }
  }

  // Every strip asks twice, so the barrier's parity follows from kFirst.
  template <int kFirst>
  __device__ __forceinline__ void take_c() {
    shared_.fetched(consumer_).wait(kFirst / 2);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      load_fragments(held_ + kFirst * kPairsPerBox + 4 * i, buffer(i / 4) + place(i % 4, false));
  }

  const Job& job_;
  Shared shared_;
  int consumer_;
  Strip strip_{};  // Whose result is held.
  std::uint32_t held_[kTileBoxes * kPairsPerBox]{};
};

}  // namespace shardstep::cuda::hopper
