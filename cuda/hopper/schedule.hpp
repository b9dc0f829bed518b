// Which cluster computes which tiles, and in which order. It changes no bit of the result.
#pragma once

#include <vector>

#include "base/backend.hpp"
#include "hopper/shapes.hpp"

namespace shardstep::cuda::hopper {

// Of a symmetric result, only those on and below the diagonal.
std::int64_t tile_count(const Product& product);

// Cluster c's i-th tile is at i * clusters + c.
std::vector<Tile> schedule(const Product& product, int clusters);

}  // namespace shardstep::cuda::hopper
