// Questions about strides, and the translation of a tensor into a kernel's View.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/view.hpp"
#include "shardstep/tensor.hpp"

namespace shardstep {

// The elements [start, stop) of a tensor, in logical row-major order.
struct Interval {
  std::int64_t start = 0;
  std::int64_t stop = 0;

  std::int64_t size() const { return stop - start; }
  bool operator==(const Interval&) const = default;
};

inline Interval overlap(Interval a, Interval b) {
  const std::int64_t start = std::max(a.start, b.start);
  return {start, std::max(start, std::min(a.stop, b.stop))};
}

// The bytes from a tensor's lowest element to the end of its highest.
struct Extent {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  bool overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }
};

constexpr std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

inline void* advance(void* data, std::int64_t bytes) { return static_cast<char*>(data) + bytes; }

Shape row_major_strides(std::span<const std::int64_t> shape);
bool is_row_major(const TensorView& tensor);
// Its elements fill their extent, each once, in some order.
bool is_dense(const TensorView& tensor);
// No two of its elements share memory, as far as sorted strides can tell.
bool is_injective(const TensorView& tensor);
// The same elements in the same places.
bool same_tensor(const TensorView& a, const TensorView& b);
Extent extent_of(const TensorView& tensor);

std::optional<Scalar> scalar_of(DType dtype);

// The axes that a View needs, merged where they can be. Empty for a row-major tensor.
std::vector<Axis> axes_of(const TensorView& tensor);

// `axes` is where the device holds the `rank` results of axes_of.
View make_view(const TensorView& tensor, std::int64_t start, const Axis* axes, std::size_t rank);

}  // namespace shardstep
