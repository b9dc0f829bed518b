#include "base/layout.hpp"

#include <algorithm>
#include <cstdlib>

namespace shardstep {
namespace {

// By rising stride, without signs.
std::vector<Axis> sorted_axes(const TensorView& tensor) {
  std::vector<Axis> axes = axes_of(tensor);
  for (Axis& axis : axes) axis.stride = std::abs(axis.stride);
  std::ranges::sort(axes, {}, &Axis::stride);
  return axes;
}

}  // namespace

Shape row_major_strides(std::span<const std::int64_t> shape) {
  Shape strides(shape.size());
  std::int64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return strides;
}

bool is_row_major(const TensorView& tensor) {
  std::int64_t expected = 1;
  for (std::size_t axis = tensor.strides.size(); axis-- > 0;) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) return tensor.size() == 0;
    expected *= tensor.shape[axis];
  }
  return true;
}

bool is_dense(const TensorView& tensor) {
  std::int64_t expected = 1;
  for (const Axis& axis : sorted_axes(tensor)) {
    if (axis.stride != expected) return false;
    expected *= axis.size;
  }
  return true;
}

bool is_injective(const TensorView& tensor) {
  std::int64_t reach = 0;
  for (const Axis& axis : sorted_axes(tensor)) {
    if (axis.stride <= reach) return false;
    reach += (axis.size - 1) * axis.stride;
  }
  return true;
}

bool same_tensor(const TensorView& a, const TensorView& b) {
  return a.data == b.data && a.dtype == b.dtype && std::ranges::equal(a.shape, b.shape) &&
         axes_of(a) == axes_of(b);
}

Extent extent_of(const TensorView& tensor) {
  const std::int64_t size = tensor.size();
  if (size == 0) return {};
  std::int64_t low = 0;
  std::int64_t high = tensor.strides.empty() ? size : 1;
  for (std::size_t axis = 0; axis < tensor.strides.size(); ++axis) {
    const std::int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis];
    (reach < 0 ? low : high) += reach;
  }
  const auto at = [&](std::int64_t element) {
    return reinterpret_cast<std::uintptr_t>(tensor.data) +
           static_cast<std::uintptr_t>(element * tensor.dtype.bytes());
  };
  return {at(low), at(high)};
}

std::optional<Scalar> scalar_of(DType dtype) {
  if (dtype == kFloat32) return Scalar::kFloat32;
  if (dtype == kBFloat16) return Scalar::kBFloat16;
  if (dtype == kFloat16) return Scalar::kFloat16;
  if (dtype == kFloat64) return Scalar::kFloat64;
  return std::nullopt;
}

std::vector<Axis> axes_of(const TensorView& tensor) {
  std::vector<Axis> axes;
  if (is_row_major(tensor)) return axes;
  for (std::size_t axis = tensor.shape.size(); axis-- > 0;) {
    const Axis next{tensor.shape[axis], tensor.strides[axis]};
    if (next.size == 1) continue;
    if (!axes.empty() && axes.back().size * axes.back().stride == next.stride) {
      axes.back().size *= next.size;
    } else {
      axes.push_back(next);
    }
  }
  return axes;
}

View make_view(const TensorView& tensor, std::int64_t start, const Axis* axes, std::size_t rank) {
  const Scalar scalar = scalar_of(tensor.dtype).value_or(Scalar::kFloat32);
  if (rank == 0) return {advance(tensor.data, start * tensor.dtype.bytes()), nullptr, 0, 0, scalar};
  return {tensor.data, axes, start, static_cast<std::int32_t>(rank), scalar};
}

}  // namespace shardstep
