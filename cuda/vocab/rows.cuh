// How the vocabulary's kernels reach rows: in packs of neighbouring elements.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/vocab.hpp"
#include "runtime/cuda_backend.hpp"
#include "runtime/pack.cuh"

namespace shardstep::cuda {

inline constexpr int kPackSize = 8;

// As narrow, but two at a time in hardware, which gives a NaN other bits.
template <class T, int kCount>
__device__ Pack<T, kCount> narrowed(const Pack<float, kCount>& wide) {
  Pack<T, kCount> result;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 pair{wide.values[i], wide.values[(i + 1) % kCount]};
    constexpr std::size_t kBytes = sizeof(T) * (kCount > 1 ? 2 : 1);
    if constexpr (std::is_same_v<T, BFloat16>) {
      const __nv_bfloat162_raw rounded = __float22bfloat162_rn(pair);
      memcpy(&result.values[i], &rounded, kBytes);
    } else if constexpr (std::is_same_v<T, Float16>) {
      const __half2_raw rounded = __float22half2_rn(pair);
      memcpy(&result.values[i], &rounded, kBytes);
    } else {
      memcpy(&result.values[i], &pair, kBytes);
    }
  }
  return result;
}

__host__ __device__ inline std::int64_t blocks_for(std::int64_t threads) {
  return (threads + kThreads - 1) / kThreads;
}

__device__ inline std::int64_t thread_index() {
  return std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
}

// Whether every row is made of aligned packs.
inline bool has_packs(const Rows& rows, std::int64_t width) {
  std::int64_t offsets = width;
  for (int axis = 0; axis < rows.rank; ++axis) offsets |= rows.axes[axis].stride;
  return rows.step == 1 && offsets % kPackSize == 0 &&
         reinterpret_cast<std::uintptr_t>(rows.data) % 16 == 0;
}

// Shares a block among rows of `units` each. A row is cut into tiles, and a power of two of the
// threads take a tile, each kUnits of it.
struct Tiling {
  static constexpr int kUnits = 4;

  std::int64_t units;
  int shift = 0;
  std::int64_t tiles = 0;

  Tiling(std::int64_t row_units, int most_lanes) : units(row_units) {
    while ((1 << shift) < most_lanes && (kUnits << shift) < units) ++shift;
    // Even a row of nothing has its id looked at.
    tiles = units > 0 ? (units - 1) / (kUnits << shift) + 1 : 1;
  }

  // The blocks that one tile of so many rows takes.
  __host__ __device__ std::int64_t groups(std::int64_t rows) const {
    return blocks_for(rows << shift);
  }
  __device__ std::int64_t row(std::int64_t group) const {
    return (group * kThreads + threadIdx.x) >> shift;
  }
  // This thread's i-th, which may be past the end.
  __device__ std::int64_t unit(std::int64_t tile, int i) const {
    return ((tile * kUnits + i) << shift) + (threadIdx.x & ((1U << shift) - 1));
  }
};

__device__ inline void sound(const Alarm& alarm, std::int64_t id) {
  if (alarm.worst == nullptr) return;
  atomicMax(reinterpret_cast<unsigned long long*>(alarm.worst),
            static_cast<unsigned long long>(id));
  *alarm.raised = 1;
}

}  // namespace shardstep::cuda
