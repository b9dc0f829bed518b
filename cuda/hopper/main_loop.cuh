// The two roles in a block: one thread fills the ring of stages, and two warpgroups multiply.
// A job has the operands' maps `a` and `b`, its `steps` along k, `layout(row, col, step)`,
// `overlaps`, `reuses_b(tile)`, `prefetch_maps()` and an overload of `each_tile`.
#pragma once

#include "hopper/stages.cuh"
#include "hopper/wgmma.cuh"

namespace shardstep::cuda::hopper {

__device__ inline Corner corner_of(bool across, int position, int step, int matrix) {
  return across ? Corner{position, step * kBox, matrix} : Corner{step * kBox, position, matrix};
}

// Both blocks need all of b's boxes, so each fetches half of them for both.
template <class Job>
__device__ void produce(const Job& job, Shared shared) {
  Turn turn;
  each_tile(job, [&](const Tile& tile) {
    for (int step = 0; step < job.steps; ++step, ++turn.count) {
      const int stage = turn.stage();
      const auto [across_a, across_b] = job.layout(tile.row * kTile, tile.col * kTile, step);
      shared.emptied(stage).wait(turn.parity() ^ 1U);
      shared.filled(stage).arrive_expecting(job.reuses_b(tile) ? kTileBoxes * kBoxBytes
                                                               : kStageBytes);
#pragma unroll
      for (int i = 0; i < kConsumers; ++i) {
        const int row = tile.row * kTile + strip_of(i) * kBox;
        const int box = 2 * rank_in_cluster() + i;
        const int col = tile.col * kTile + box * kBox;
        if (!job.reuses_b(tile))
          load_box(shared.a(stage, i), job.a, corner_of(across_a, row, step, tile.matrix),
                   shared.filled(stage));
        load_box_twice(shared.b(stage, box), job.b, corner_of(across_b, col, step, tile.matrix),
                       shared.filled(stage));
      }
    }
  });
}

// A warpgroup's products, of 16-bit operands of type T.
template <class T>
class MainLoop {
 public:
  __device__ explicit MainLoop(Shared shared) : shared_(shared) {}

  // Starts that step of a strip. `a` says which of a stage's boxes is the strip's part of a.
  template <int kBoxes>
  __device__ __forceinline__ void step(int index, int a, Layout layout) {
    const int stage = turn_.stage();
    shared_.filled(stage).wait(turn_.parity());
    if (layout.across_a) {
      start<true, true, kBoxes>(stage, index, a);
    } else if (layout.across_b) {
      start<false, true, kBoxes>(stage, index, a);
    } else {
      start<false, false, kBoxes>(stage, index, a);
    }
    wait_for_products<1>();
    if (index > 0) release_previous_stage();
    ++turn_.count;
  }

  // After a strip's last step. The sums may be changed.
  __device__ __forceinline__ StripSums& sums() {
    wait_for_products<0>();
    pin(sums_);
    release_previous_stage();
    return sums_;
  }

 private:
  template <bool kAcrossA, bool kAcrossB, int kBoxes>
  __device__ __forceinline__ void start(int stage, int index, int a) {
    begin_products();
#pragma unroll
    for (int slice = 0; slice < kBox / 16; ++slice) {
      multiply<T, kAcrossA, kAcrossB, kBoxes>(sums_, describe<kAcrossA>(shared_.a(stage, a), slice),
                                              describe<kAcrossB>(shared_.b(stage), slice),
                                              index + slice);
    }
    end_products();
  }

  // Both producers write to it, so each warp tells both.
  __device__ void release_previous_stage() const {
    const auto lane = static_cast<int>(threadIdx.x % 32);
    if (lane < kClusterBlocks) shared_.emptied(Turn{turn_.count - 1}.stage()).arrive_at(lane);
    __syncwarp();
  }

  Shared shared_;
  Turn turn_;
  StripSums sums_{};
};

// A kernel's body. Each of the warpgroups that multiply calls `consume(shared, its index)`.
template <class Job, class Consume>
__device__ __forceinline__ void run_roles(const Job& job, Consume consume) {
  extern __shared__ char memory[];
  const auto start = static_cast<Address>(__cvta_generic_to_shared(memory));
  const Shared shared{(start + Shared::kAlignment - 1) / Shared::kAlignment * Shared::kAlignment};
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      shared.filled(stage).init(1);
      shared.emptied(stage).init(kClusterBlocks * kConsumers * 4);
    }
    for (int consumer = 0; consumer < kConsumers; ++consumer) shared.fetched(consumer).init(1);
    Barrier::publish_inits();
  }
  if (threadIdx.x == 32) job.prefetch_maps();
  sync_cluster();
  // Of a kernel that overlaps the one in front of it, one idle warp waits in its place. So it still
  // ends after that one, and the next starts after that one's end: at most two run at a time.
  const bool stands_in = job.overlaps && blockIdx.x == gridDim.x - 1;
  if (!job.overlaps) wait_for_previous_kernel();
  if (!stands_in) let_next_kernel_start();

  // The shuffle tells the compiler that a warp agrees on it.
  const int group = __shfl_sync(~0U, static_cast<int>(threadIdx.x / 128), 0);
  if (group == kConsumers) {
    shrink_registers<40>();
    if (threadIdx.x % 128 == 0) produce(job, shared);
    if (stands_in && threadIdx.x % 128 == 32) {
      wait_for_previous_kernel();
      let_next_kernel_start();
    }
    __syncwarp();
    sync_cluster();  // Neither block may leave while the other can still reach its memory.
  } else {
    grow_registers<232>();
    consume(shared, group);
    sync_cluster();
  }
}

}  // namespace shardstep::cuda::hopper
