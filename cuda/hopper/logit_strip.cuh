// What the head's first product does with a strip's sums. A thread has two of the strip's rows, and
// shares each with the three others of its quad: in turn, each has two neighbouring columns.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "hopper/held_strip.cuh"
#include "hopper/wgmma.cuh"
#include "kernels/head.hpp"

namespace shardstep::cuda::hopper {

static_assert(kTile == LogitBlock::kPartColumns);

template <class T>
__device__ std::uint32_t pair_of(float first, float second) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return cast_bits<std::uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(first, second)));
  } else {
    return cast_bits<std::uint32_t>(__half2_raw(__floats2half2_rn(first, second)));
  }
}

// Each pass over the sums that an option needs is a branch of its own, which a whole warp takes.
class LogitStrip {
 public:
  // It reads about its rows, so it is best made while the products still run.
  __device__ __forceinline__ LogitStrip(const LogitBlock& block, Corner corner, bool with_slopes)
      : block_(block),
        row_(corner.row + static_cast<int>(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4)),
        column_(corner.col + static_cast<int>(threadIdx.x % 4 * 2)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(row_ + 8 * half, block.tokens - 1);
      targets_[half] = block.target_column(row) - column_;
      if (with_slopes) slopes_[half] = block.slopes[row];
    }
  }

  __device__ __forceinline__ void make_logits(StripSums& sums) const {
    if (block_.bias != nullptr) {
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        const float2 bias =
            __ldg(reinterpret_cast<const float2*>(block_.bias + column_ + offset(i)));
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i + j] += j % 2 == 0 ? bias.x : bias.y;
      }
    }
    if (block_.map.scale != 1) each([&](int i) { sums[i] *= block_.map.scale; });
    if (block_.map.cap != 0) each([&](int i) { sums[i] = block_.map.capped(sums[i]); });
  }

  // Writes the rows' parts, and holds the logits less their peak.
  __device__ __forceinline__ void summarise(StripSums& logits, HeldStrip& held) const {
    LogitSums parts[2];
    // Columns past the end have logits of zero, until they are masked.
    if (block_.with_total) each([&](int i) { parts[half(i)].total += logits[i]; });
    if (column_ / kTile == block_.columns / kTile) {
      const int left = block_.columns - column_;
      each([&](int i) { logits[i] = offset(i) < left ? logits[i] : -INFINITY; });
    }
    if (has_targets()) each([&](int i) { parts[half(i)].target += is_target(i) ? logits[i] : 0; });

    each([&](int i) { parts[half(i)].peak = fmaxf(parts[half(i)].peak, logits[i]); });
    for (LogitSums& part : parts) {
      for (int lanes = 1; lanes < 4; lanes *= 2)
        part.peak = fmaxf(part.peak, __shfl_xor_sync(~0U, part.peak, lanes));
    }
    each([&](int i) { logits[i] -= parts[half(i)].peak; });
    if (block_.with_moment) {
      each([&](int i) {
        const float exponential = decay(logits[i]);
        parts[half(i)].exponentials += exponential;
        parts[half(i)].moment = fmaf(exponential, bounded(logits[i]), parts[half(i)].moment);
      });
    } else {
      each([&](int i) { parts[half(i)].exponentials += decay(logits[i]); });
    }
    hold<Float16>(logits, held);
    record(parts[0], row_);
    record(parts[1], row_ + 8);
  }

  template <class T>
  __device__ __forceinline__ void differentiate(StripSums& logits, HeldStrip& held) const {
    if (block_.map.cap != 0) {
      each([&](int i) { logits[i] = slopes_[half(i)].at(logits[i], is_target(i), block_.map); });
    } else {
      each([&](int i) { logits[i] = slopes_[half(i)].plain(logits[i]); });
      if (has_targets())
        each([&](int i) { logits[i] -= is_target(i) ? slopes_[half(i)].at_target : 0; });
    }
    hold<T>(logits, held);
  }

 private:
  static constexpr int kCount = sizeof(StripSums) / sizeof(float);

  // Of the i-th sum: which of the two rows it is in, and its column less the thread's first.
  __device__ static constexpr int half(int i) { return i / 2 % 2; }
  __device__ static constexpr int offset(int i) { return i / 4 * 8 + i % 2; }

  template <class Body>
  __device__ __forceinline__ static void each(Body body) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) body(i);
  }

  template <class T>
  __device__ __forceinline__ static void hold(const StripSums& values, HeldStrip& held) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) held.pairs[i / 2] = pair_of<T>(values[i], values[i + 1]);
  }

  __device__ bool is_target(int i) const { return offset(i) == targets_[half(i)]; }
  __device__ bool has_targets() const {
    const auto near = [](int target) { return target >= 0 && target < kTile; };
    return __any_sync(~0U, near(targets_[0]) || near(targets_[1]));
  }

  __device__ __forceinline__ void record(LogitSums part, int row) const {
    const auto sum_quad = [](float& value) {
      for (int lanes = 1; lanes < 4; lanes *= 2) value += __shfl_xor_sync(~0U, value, lanes);
    };
    sum_quad(part.exponentials);
    sum_quad(part.moment);
    sum_quad(part.total);
    sum_quad(part.target);
    if (threadIdx.x % 4 == 0 && row < block_.tokens)
      block_.parts[row * block_.parts_per_row() + column_ / kTile] = part;
  }

  const LogitBlock& block_;
  int row_;
  int column_;
  int targets_[2];  // Less the thread's first column.
  LogitSlope slopes_[2];
};

}  // namespace shardstep::cuda::hopper
