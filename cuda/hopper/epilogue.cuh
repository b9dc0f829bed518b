// What happens around a strip's sums in Muon's product. The tensor cores wait only while the sums
// are scaled and rounded into other registers. Those are stored during the next strip's first
// steps, and then take in that strip's part of c.
#pragma once

#include <cuda_fp16.h>

#include "hopper/held_strip.cuh"
#include "hopper/job.cuh"
#include "hopper/wgmma.cuh"

namespace shardstep::cuda::hopper {

class Epilogue {
 public:
  // A main loop must have this many steps, and call `advance` after each.
  static constexpr int kSteps = 8;

  __device__ Epilogue(const Job& job, Shared shared, int consumer)
      : job_(job), held_{shared, consumer} {}

  __device__ __forceinline__ void advance(int step, const Strip& next) {
    if (step >= kSteps) return;
    held_.store(step, job_.d, job_.mirror_span);
    if (step == 0) take_factor(next);
    if (job_.beta == 0) return;
    if (step == 4) ask_for_c(next, 0);
    if (step == 5) {
      take_c<0>();
      ask_for_c(next, 2);
    }
    if (step == 7) take_c<2>();
  }

  template <int kBoxes>
  __device__ __forceinline__ void hold(const StripSums& sums, const Strip& strip) {
    const auto round = [&](auto added) {
#pragma unroll
      for (int i = 0; i < kBoxes * kPairsPerBox; ++i) {
        const float2 c = added(i);
        const __half2_raw pair =
            __floats2half2_rn(fmaf(alpha_, sums[2 * i], c.x), fmaf(alpha_, sums[2 * i + 1], c.y));
        memcpy(&held_.pairs[i], &pair, sizeof pair);
      }
    };
    if (job_.beta == 0) {
      round([](int) { return float2{}; });
    } else {
      round([&](int i) {
        __half2_raw pair;
        memcpy(&pair, &held_.pairs[i], sizeof pair);
        const float2 c = __half22float2(pair);
        return float2{beta_ * c.x, beta_ * c.y};
      });
    }
    held_.strip = strip;
  }

  // After the last strip.
  __device__ __forceinline__ void finish() { held_.finish(job_.d, job_.mirror_span); }

 private:
  static constexpr int kPairsPerBox = HeldStrip::kPairsPerBox;

  __device__ Barrier fetched() const { return held_.shared.fetched(held_.consumer); }

  // Early, since the compiler would fill a wait in `hold` with work that needs too many registers.
  __device__ void take_factor(const Strip& strip) {
    const float factor = job_.factors != nullptr ? __ldcg(job_.factors + strip.corner.matrix) : 1;
    alpha_ = job_.alpha * factor;
    beta_ = job_.beta * factor;
  }

  __device__ void ask_for_c(const Strip& strip, int first) const {
    fence_for_copies();
    held_.wait_for_buffers();
    if (!HeldStrip::leads()) return;
    const int count = max(min(strip.boxes - first, 2), 0);
    fetched().arrive_expecting(count * kBoxBytes);
    for (int i = 0; i < count; ++i) {
      const Corner at{strip.corner.col + (first + i) * kBox, strip.corner.row, strip.corner.matrix};
      load_box(held_.buffer(i), job_.c, at, fetched());
    }
  }

  // Every strip asks twice, so the barrier's parity follows from kFirst.
  template <int kFirst>
  __device__ __forceinline__ void take_c() {
    fetched().wait(kFirst / 2);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      load_fragments(held_.pairs + kFirst * kPairsPerBox + 4 * i,
                     held_.buffer(i / 4) + HeldStrip::place(i % 4, false));
    }
  }

  const Job& job_;
  HeldStrip held_;
  float alpha_ = 0;
  float beta_ = 0;
};

}  // namespace shardstep::cuda::hopper
