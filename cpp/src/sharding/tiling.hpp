// Which ranks hold which region of one logical tensor.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "sharding/partition.hpp"
#include "sharding/region.hpp"

namespace shardstep {

// Ranks with the same region are replicas. The k-th holders of all regions make up the k-th copy of
// the tensor; a region with fewer holders lends them again, in turn.
struct Tiling {
  std::vector<int> members;     // The ranks that list the tensor, even with no element of it.
  std::vector<Region> regions;  // Distinct, and not empty.
  std::vector<std::vector<int>> holders;  // For each region, in rank order.

  // In rank order.
  void add(int rank, const Region& region);
  std::size_t copies() const;
  // A rank's region, and which of its holders it is.
  std::optional<std::pair<std::size_t, std::size_t>> place_of(int rank) const;

  static std::shared_ptr<const Tiling> of_one_rank(const Shape& shape);
  static std::shared_ptr<const Tiling> of_zero(const Shape& shape, const Bounds& bounds);

 private:
  std::map<Shape, std::size_t> known_;  // Each region's place, by its numbers.
};

}  // namespace shardstep
