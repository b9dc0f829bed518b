// How Muon's options cut a tensor into matrices.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/checks.hpp"
#include "base/layout.hpp"
#include "shardstep/muon.hpp"

namespace shardstep {

// One matrix of a tensor, and the part of it that lies in the tensor's interval.
struct Matrix {
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t origin;  // Of its first element, counted from the interval's start.
  std::int64_t pitch;
  Interval held;  // In its own row-major order.
  std::size_t tensor;
  double lr_scale;
  std::int64_t first;    // Where its first element falls in the logical tensor.
  std::int32_t row = 0;  // In the device's table.

  // How many of its elements come before that position of the logical tensor.
  std::int64_t elements_before(std::int64_t position) const {
    std::int64_t count = std::max<std::int64_t>(position - first, 0);
    if (pitch != cols) count = count / pitch * cols + std::min(count % pitch, cols);
    return std::min(count, rows * cols);
  }

  // The operations that its iteration takes.
  double work() const {
    const auto n = static_cast<double>(std::min(rows, cols));
    return (6 * static_cast<double>(std::max(rows, cols)) + 14 * n) * n * n;
  }
};

// Matrices that go through the same iteration.
struct MatrixSet {
  Schedule schedule;
  std::vector<Matrix> matrices;
};

// Checks that the rule can read `shape` as matrices. Their `tensor` is left for the caller.
std::vector<Matrix> matrices_of(const ErrorLabel& label, const Shape& shape, Interval interval,
                                const Muon& rule);

}  // namespace shardstep
