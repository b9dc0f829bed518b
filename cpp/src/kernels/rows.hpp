// A tensor as rows along its last axis. Unlike a View it needs no device memory, so that a call
// can hand a new tensor to a kernel without a copy or a wait.
#pragma once

#include <cmath>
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

// Copies rows to a row-major matrix of another type, and scales them. They may be the same memory.
struct ConvertArgs {
  Rows from;           // Without data, every element is one.
  std::int64_t first;  // Of its rows.
  void* to;
  Scalar scalar;
  std::int64_t pitch;
  std::int64_t rows;
  std::int64_t width;
  Scalar through = Scalar::kFloat32;  // Values are rounded to this on the way.
  double factor = 1;
  const float* times = nullptr;  // A further factor, on the device.
  const float* over = nullptr;   // A count to divide by, on the device, unless it is zero.
  // If given, on the device: the row of `from` for each from `first` on. A negative one is zeros.
  const std::int32_t* order = nullptr;

  SHARDSTEP_INLINE std::int64_t source(std::int64_t row) const {
    return order != nullptr ? order[first + row] : first + row;
  }

  // A loss of no tokens that is divided by their count has an infinite gradient, and passes on
  // zeros.
  struct Scale {
    Factor factor;
    bool infinite;

    SHARDSTEP_INLINE float times(float value) const {
      return infinite && value == 0 ? 0 : factor.times(value);
    }
  };

  SHARDSTEP_INLINE Scale scale() const {
    const double count = over != nullptr && *over != 0 ? *over : 1;
    const float further = times != nullptr ? *times : 1;
    return {Factor::of(factor * further / count), fabsf(further) == HUGE_VALF};
  }
};

}  // namespace shardstep
