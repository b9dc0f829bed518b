// The two roles in a block: one thread fills the ring of stages, and two warpgroups multiply.
// kAcrossA and kAcrossB say that k counts an operand's rows in memory.
#pragma once

#include "hopper/epilogue.cuh"
#include "hopper/wgmma.cuh"

namespace shardstep::cuda::hopper {

template <bool kAcross>
__device__ Corner corner_of(int position, int step, int matrix) {
  return kAcross ? Corner{position, step * kBox, matrix} : Corner{step * kBox, position, matrix};
}

// Both blocks need all of b's boxes, so each fetches half of them for both.
template <bool kAcrossA, bool kAcrossB>
__device__ void produce(const Job& job, Shared shared) {
  Turn turn;
  each_tile(job, [&](const Tile& tile) {
    for (int step = 0; step < job.steps; ++step, ++turn.count) {
      const int stage = turn.stage();
      shared.emptied(stage).wait(turn.parity() ^ 1U);
      shared.filled(stage).arrive_expecting(job.reuses_b(tile) ? kTileBoxes * kBoxBytes
                                                               : kStageBytes);
#pragma unroll
      for (int i = 0; i < kConsumers; ++i) {
        const int row = tile.row * kTile + strip_of(i) * kBox;
        const int box = 2 * rank_in_cluster() + i;
        const int col = tile.col * kTile + box * kBox;
        if (!job.reuses_b(tile))
          load_box(shared.a(stage, i), job.a, corner_of<kAcrossA>(row, step, tile.matrix),
                   shared.filled(stage));
        load_box_twice(shared.b(stage, box), job.b, corner_of<kAcrossB>(col, step, tile.matrix),
                       shared.filled(stage));
      }
    }
  });
}

template <bool kAcrossA, bool kAcrossB>
class Consumer {
 public:
  __device__ Consumer(const Job& job, Shared shared, int index)
      : job_(job), shared_(shared), index_(index), epilogue_(job, shared, index) {}

  __device__ __forceinline__ void run() {
    each_tile(job_, [&](const Tile& tile) {
      const int strip = strip_of(index_);
      const int needed = job_.symmetric && tile.row == tile.col ? strip + 1 : kTileBoxes;
      const Corner corner{tile.col * kTile, tile.row * kTile + strip * kBox, tile.matrix};
      a_ = job_.reuses_b(tile) ? kConsumers + strip : index_;
      switch (min(needed, job_.cols - tile.col * kTileBoxes)) {
        case 1:
          return compute<1>(corner);
        case 2:
          return compute<2>(corner);
        case 3:
          return compute<3>(corner);
        default:
          return compute<4>(corner);
      }
    });
    epilogue_.finish();
  }

 private:
  template <int kBoxes>
  __device__ __forceinline__ void compute(Corner corner) {
    const Strip strip{corner, kBoxes};
#pragma unroll 1
    for (int step = 0; step < job_.steps; ++step, ++turn_.count) {
      const int stage = turn_.stage();
      shared_.filled(stage).wait(turn_.parity());
      begin_products();
#pragma unroll
      for (int slice = 0; slice < kBox / 16; ++slice) {
        multiply<kAcrossA, kAcrossB, kBoxes>(sums_, describe<kAcrossA>(shared_.a(stage, a_), slice),
                                             describe<kAcrossB>(shared_.b(stage), slice),
                                             step + slice);
      }
      end_products();
      wait_for_products<1>();
      if (step > 0) release_previous_stage();
      epilogue_.advance(step, strip);
    }
    wait_for_products<0>();
    pin(sums_);
    release_previous_stage();
    epilogue_.hold<kBoxes>(sums_, strip);
  }

  // Both producers write to it, so each warp tells both.
  __device__ void release_previous_stage() const {
    const auto lane = static_cast<int>(threadIdx.x % 32);
    if (lane < kClusterBlocks) shared_.emptied(Turn{turn_.count - 1}.stage()).arrive_at(lane);
    __syncwarp();
  }

  const Job& job_;
  Shared shared_;
  int index_;
  int a_ = 0;  // Which of a stage's boxes is this strip's part of a.
  Turn turn_;
  GradAccumulator sums_{};
  Epilogue epilogue_;
};

}  // namespace shardstep::cuda::hopper
