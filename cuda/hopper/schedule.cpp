#include "hopper/schedule.hpp"

#include <algorithm>
#include <queue>

namespace shardstep::cuda::hopper {
namespace {

// A tile on the diagonal has 5/8 of the sums to make, but as much to wait for.
constexpr int kWholeCost = 4;
constexpr int kDiagonalCost = 3;

int tiles_along(std::int64_t size) { return static_cast<int>((size + kTile - 1) / kTile); }

std::vector<Tile> in_bands(const Product& product) {
  const int rows = tiles_along(product.m);
  const int cols = tiles_along(product.n);
  std::vector<Tile> tiles;
  for (std::int64_t turn = 0; turn < product.batch; ++turn) {
    const auto matrix =
        static_cast<std::int32_t>(product.backwards ? product.batch - 1 - turn : turn);
    for (int band = 0; band < rows; band += kBandRows) {
      for (int col = 0; col < cols; ++col) {
        for (int row = band; row < std::min(band + kBandRows, rows); ++row) {
          if (!product.symmetric || col <= row)
            tiles.push_back(
                {matrix, static_cast<std::int16_t>(row), static_cast<std::int16_t>(col)});
        }
      }
    }
  }
  return tiles;
}

}  // namespace

std::int64_t tile_count(const Product& product) {
  const std::int64_t rows = tiles_along(product.m);
  return product.batch *
         (product.symmetric ? rows * (rows + 1) / 2 : rows * tiles_along(product.n));
}

std::vector<Tile> schedule(const Product& product, int clusters) {
  std::vector<Tile> tiles = in_bands(product);
  const auto whole = [&](const Tile& tile) { return !product.symmetric || tile.row != tile.col; };
  // Short tiles fill the gaps at the end. Where a tile's operands are too long for the cache they
  // all wait until then, since clusters share them only while they keep in step.
  const bool in_step = product.k >= 8192;
  const std::int64_t last =
      in_step ? std::ssize(tiles) : std::min<std::int64_t>(std::ssize(tiles), 2L * clusters);
  std::stable_partition(tiles.end() - last, tiles.end(), whole);

  // Each goes to the cluster that will be free first.
  using Load = std::pair<std::int64_t, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int cluster = 0; cluster < clusters; ++cluster) loads.emplace(0, cluster);
  std::vector<std::vector<Tile>> taken(clusters);
  for (const Tile& tile : tiles) {
    const auto [load, cluster] = loads.top();
    loads.pop();
    loads.emplace(load + (whole(tile) ? kWholeCost : kDiagonalCost), cluster);
    taken[cluster].push_back(tile);
  }

  // The longest lists come first, since beside another product the first clusters start earliest.
  const std::size_t most = std::ranges::max_element(taken, {}, std::ranges::size)->size();
  std::vector<Tile> table((most + 1) * clusters, Tile{-1, 0, 0});
  for (int place = clusters - 1; place >= 0; --place, loads.pop()) {
    const std::vector<Tile>& own = taken[loads.top().second];
    for (std::size_t turn = 0; turn < own.size(); ++turn)
      table[turn * clusters + place] = own[turn];
  }
  return table;
}

}  // namespace shardstep::cuda::hopper
