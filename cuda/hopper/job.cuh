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
  bool symmetric;
  bool squares;  // It is symmetric, and b is a's transpose.

  __device__ void prefetch_maps() const {
    prefetch_map(a);
    prefetch_map(b);
    prefetch_map(c);
    prefetch_map(d);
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
