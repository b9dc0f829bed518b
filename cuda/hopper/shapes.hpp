// How the Hopper product cuts its matrices.
//
// A cluster of two blocks computes a tile of 4 by 4 boxes. Each block has two warpgroups that
// multiply, and each of those takes one strip: a row of the tile's boxes. The first block has
// strips 0 and 3, and the second 1 and 2. On the diagonal of a symmetric result strip i needs only
// i + 1 boxes, so both blocks then have five, where a whole tile gives them eight.
#pragma once

#include <cstdint>

namespace shardstep::cuda::hopper {

// A box is what the copy engine moves at once: a square of 16-bit elements with rows of 128 bytes.
inline constexpr int kBox = 64;
inline constexpr int kRowBytes = 2 * kBox;
inline constexpr int kBoxBytes = kBox * kRowBytes;

inline constexpr int kTileBoxes = 4;
inline constexpr int kTile = kTileBoxes * kBox;
inline constexpr int kClusterBlocks = 2;
inline constexpr int kConsumers = 2;
inline constexpr int kBlockThreads = 128 * (kConsumers + 1);

// Tiles are taken down bands of this many rows. The clusters that run together then cover a square,
// and share its operands in the cache.
inline constexpr int kBandRows = 8;

// Whether k counts each operand's rows in memory. For a it does so only if it does for b.
struct Layout {
  bool across_a;
  bool across_b;
};

// Rows and columns count tiles.
struct alignas(8) Tile {
  std::int32_t matrix;  // Negative at the end of a cluster's list.
  std::int16_t row;
  std::int16_t col;
};

}  // namespace shardstep::cuda::hopper
