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
  // NorMuon's lines are its rows or its columns, and follow so many others of its tensor's.
  bool by_rows = true;
  std::int64_t first_line = 0;

  std::int64_t lines() const { return by_rows ? rows : cols; }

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

// The shape of a value for each of their lines: the stack's axes, then the blocks' lines joined.
Shape lines_of(const Shape& shape, const Muon& rule);

// For each of those matrices, its patches in the order of the regions.
std::vector<std::vector<Patch>> patches_of(const Shape& shape, const Muon& rule,
                                           std::span<const Region> regions);

}  // namespace shardstep
