// The scales of packed moments, looked up in shared memory. They have the bits of the computed
// ones, whose wide products and roots would keep a step from the speed of memory.
#pragma once

#include "kernels/moments.hpp"
#include "runtime/cuda_backend.hpp"

namespace shardstep::cuda {

class TabledScales : public PackedScales {
 public:
  // Every thread of the block calls it, before any other function.
  __device__ static void fill() {
#pragma unroll
    for (unsigned steps = threadIdx.x; steps < kSquares; steps += kThreads) {
      table().squares[steps] = PackedScales::square(steps);
      table().inverse_roots[steps] = PackedScales::over_root(1, steps);
    }
    if (threadIdx.x < kRatios) table().ratios[threadIdx.x] = PackedScales::ratio(threadIdx.x);
    __syncthreads();
  }

  __device__ static Square square(std::uint32_t steps) { return table().squares[steps]; }
  __device__ static float over_root(float x, std::uint32_t steps) {
    return x * table().inverse_roots[steps];
  }
  __device__ static float ratio(std::uint32_t steps) { return table().ratios[steps]; }

 private:
  // A code has up to 682 steps, and the guard lets no gradient through that would need more.
  static constexpr unsigned kSquares = 3 * kThreads;

  struct Table {
    Square squares[kSquares];
    float inverse_roots[kSquares];
    float ratios[kRatios];
  };

  __device__ static Table& table() {
    __shared__ Table own;
    return own;
  }
};

}  // namespace shardstep::cuda
