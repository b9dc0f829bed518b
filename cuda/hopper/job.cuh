// The arguments of Muon's product.
#pragma once

#include "hopper/ptx.cuh"
#include "hopper/shapes.hpp"

namespace shardstep::cuda::hopper {

struct Job {
  CUtensorMap a;
  CUtensorMap b;
  CUtensorMap c;  // Not used if beta is zero.
  CUtensorMap d;
  const Tile* tiles;
  int steps;  // Boxes along k.
  int cols;   // Boxes along n.
  float alpha;
  float beta;
  const float* factors;  // On both of those, for each matrix. May be null.
  // Counted along k from a tile's first row and first column: where k starts to count a's and b's
  // rows in memory. A symmetric operand turns at the diagonal, so only one triangle is read.
  int a_turns;
  int b_turns;
  int mirror_span;  // A power of two: the side of the squares on the diagonal that are mirrored.
  bool squares;     // It is symmetric, and b is a's transpose.
  bool overlaps;    // It need not wait for the kernel in front of it.

  __device__ bool symmetric() const { return mirror_span > 0; }

  __device__ void prefetch_maps() const {
    prefetch_map(a);
    prefetch_map(b);
    prefetch_map(c);
    prefetch_map(d);
  }
  __device__ Layout layout(int row, int col, int step) const {
    return {step * kBox - (row & -kTile) >= a_turns, step * kBox - col >= b_turns};
  }
  // Whether a's boxes are among b's.
  __device__ bool reuses_b(const Tile& tile) const { return squares && tile.row == tile.col; }
};

// Calls `body` with each of this cluster's tiles, having asked for the next.
template <class Body>
__device__ __forceinline__ void each_tile(const Job& job, Body body) {
  const Tile* next = job.tiles + blockIdx.x / kClusterBlocks;
  for (Tile tile = *next; tile.matrix >= 0;) {
    next += gridDim.x / kClusterBlocks;
    const Tile following = *next;
    body(tile);
    tile = following;
  }
}

}  // namespace shardstep::cuda::hopper
