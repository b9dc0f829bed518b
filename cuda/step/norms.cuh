// Sums of squares within a thread and a block, in a fixed order and without atomics.
#pragma once

#include "kernels/norms.hpp"
#include "runtime/cuda_backend.hpp"

namespace shardstep::cuda {

// Most cards are slow in double precision, so the values are summed in float32, scaled by a power
// of two that keeps their squares in range.
template <int kCount>
__device__ Magnitude magnitude_of(const float (&values)[kCount]) {
  float peak = 0;
#pragma unroll
  for (const float value : values) peak = fmaxf(peak, fabsf(value));
  const int exponent = min(max(static_cast<int>(bits_of(peak) >> 23U), 1), 253) - 127;
  const float scale = __int_as_float((127 - exponent) << 23);
  float squares = 0;
#pragma unroll
  for (const float value : values) squares = fmaf(value * scale, value * scale, squares);
  return {squares * __hiloint2double((1023 + 2 * exponent) << 20, 0), peak};
}

template <class T>
__device__ T warp_sum(T own) {
  for (int distance = 16; distance > 0; distance /= 2) own += __shfl_down_sync(~0U, own, distance);
  return own;
}

// Every thread calls this once, and the first gets the block's two values.
// `merge(first, second)` adds another thread's to this one's.
template <class First, class Second, class Merge>
__device__ void block_merge(First& first, Second& second, const Merge& merge) {
  __shared__ First firsts[kThreads / 32];
  __shared__ Second seconds[kThreads / 32];
  for (int distance = 16; distance > 0; distance /= 2)
    merge(__shfl_down_sync(~0U, first, distance), __shfl_down_sync(~0U, second, distance));
  if (threadIdx.x % 32 == 0) {
    firsts[threadIdx.x / 32] = first;
    seconds[threadIdx.x / 32] = second;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / 32; ++warp) merge(firsts[warp], seconds[warp]);
  }
}

template <class T>
__device__ void block_sums(T& first, T& second) {
  block_merge(first, second, [&](T one, T other) {
    first += one;
    second += other;
  });
}

__device__ inline Magnitude block_total(Magnitude own) {
  block_merge(own.squares, own.peak,
              [&](double squares, float peak) { own.merge({squares, peak}); });
  return own;
}

// The same for the partials from `begin` up to `end`.
__device__ inline Magnitude block_fold(const Magnitude* partials, std::int64_t begin,
                                       std::int64_t end) {
  Magnitude own{};
#pragma unroll 8
  for (std::int64_t i = begin + threadIdx.x; i < end; i += kThreads) own.merge(partials[i]);
  return block_total(own);
}

}  // namespace shardstep::cuda
