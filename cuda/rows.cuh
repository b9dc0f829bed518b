// How the vocabulary's kernels reach rows: in packs of neighbouring elements.
#pragma once

#include <cstdint>

#include "cuda_backend.hpp"
#include "kernels/vocab.hpp"

namespace shardstep::cuda {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T values[kCount];

  // Packs of more than one element must be contiguous and aligned.
  __device__ static Pack& at(T* first) { return *reinterpret_cast<Pack*>(first); }
  __device__ static const Pack& at(const T* first) { return *reinterpret_cast<const Pack*>(first); }
};

inline constexpr int kPackSize = 8;

// Whether every row is made of aligned packs.
inline bool has_packs(const Rows& rows, std::int64_t width) {
  std::int64_t offsets = width;
  for (int axis = 0; axis < rows.rank; ++axis) offsets |= rows.axes[axis].stride;
  return rows.step == 1 && offsets % kPackSize == 0 &&
         reinterpret_cast<std::uintptr_t>(rows.data) % 16 == 0;
}

// Shares a block among rows: each gets a power of two of the threads, and a wide one several tiles.
struct Tiling {
  int shift = 0;
  std::int64_t tiles = 1;

  // For a row that has work for this many threads.
  static Tiling of(std::int64_t threads) {
    Tiling tiling;
    while (tiling.lanes() < kThreads && tiling.lanes() < threads) ++tiling.shift;
    if (threads > kThreads) tiling.tiles = (threads + kThreads - 1) / kThreads;
    return tiling;
  }

  __host__ __device__ int lanes() const { return 1 << shift; }
  __host__ __device__ std::int64_t blocks(std::int64_t rows) const {
    return ((rows << shift) + kThreads - 1) / kThreads * tiles;
  }
  __device__ std::int64_t row(std::int64_t block) const {
    return (block / tiles * kThreads + threadIdx.x) >> shift;
  }
  __device__ std::int64_t tile(std::int64_t block) const { return block % tiles; }
  __device__ int lane() const { return static_cast<int>(threadIdx.x) & (lanes() - 1); }
};

__device__ inline void sound(const Alarm& alarm, std::int64_t id) {
  if (alarm.worst == nullptr) return;
  atomicMax(reinterpret_cast<unsigned long long*>(alarm.worst),
            static_cast<unsigned long long>(id));
  *alarm.raised = 1;
}

}  // namespace shardstep::cuda
