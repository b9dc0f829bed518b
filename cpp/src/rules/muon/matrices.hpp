// How Muon's options cut a tensor into matrices, and how regions cut those.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/checks.hpp"
#include "sharding/region.hpp"
#include "shardstep/muon.hpp"

namespace shardstep {

struct Matrix {
  std::int64_t rows;
  std::int64_t cols;
  double lr_scale;

  // The operations that its iteration takes.
  double work() const {
    const auto n = static_cast<double>(std::min(rows, cols));
    return (6 * static_cast<double>(std::max(rows, cols)) + 14 * n) * n * n;
  }
};

// A rectangle of a matrix that lies in one region, in rows that are `pitch` apart there.
struct Patch {
  std::size_t region;
  std::int64_t row;  // Its corner in the matrix.
  std::int64_t col;
  std::int64_t cols;
  std::int64_t origin;  // Where its corner falls among the region's elements.
  std::int64_t pitch;
  Interval held;  // In its own row-major order. A flat region may begin or end inside it.
};

// Checks that the rule can read `shape` as matrices.
std::vector<Matrix> matrices_of(const ErrorLabel& label, const Shape& shape, const Muon& rule);

// For each of those matrices, its patches in the order of the regions.
std::vector<std::vector<Patch>> patches_of(const Shape& shape, const Muon& rule,
                                           std::span<const Region> regions);

}  // namespace shardstep
