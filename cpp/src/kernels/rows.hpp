// A tensor as rows along its last axis. Unlike a View it needs no device memory, so that a call
// can hand a new tensor to a kernel without a copy or a wait.
#pragma once

#include <cstdint>

#include "kernels/view.hpp"

namespace shardstep {

struct Rows {
  static constexpr int kMostAxes = 5;

  void* data = nullptr;
  Axis axes[kMostAxes]{};  // Those that count the rows, innermost first.
  std::int64_t step = 1;   // Between a row's elements.
  std::int32_t rank = 1;
  Scalar scalar = Scalar::kFloat32;

  template <class T>
  SHARDSTEP_INLINE T* row(std::int64_t index) const {
    if (rank == 1) return static_cast<T*>(data) + index * axes[0].stride;
    // There are fewer than 2^31 rows, and a GPU divides narrow integers much faster.
    auto rest = static_cast<std::uint32_t>(index);
    std::int64_t offset = 0;
    for (int axis = 0; axis < kMostAxes; ++axis) {
      if (axis >= rank) break;
      const auto size = static_cast<std::uint32_t>(axes[axis].size);
      offset += rest % size * axes[axis].stride;
      rest /= size;
    }
    return static_cast<T*>(data) + offset;
  }
};

struct Ids {
  Rows places;  // Each row is one id.
  std::int64_t count;
  bool wide;

  SHARDSTEP_INLINE std::int64_t operator[](std::int64_t index) const {
    return wide ? *places.row<const std::int64_t>(index) : *places.row<const std::int32_t>(index);
  }
};

}  // namespace shardstep
