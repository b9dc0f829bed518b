#include "vocab/rows.hpp"

#include <algorithm>

#include "base/layout.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

// The tensor's first `count` axes count the rows.
Rows over_axes(const ErrorLabel& label, const TensorView& tensor, std::size_t count) {
  const Shape strides = tensor.strides.empty()
                            ? row_major_strides(tensor.shape)
                            : Shape(tensor.strides.begin(), tensor.strides.end());
  const TensorView leading{.shape = tensor.shape.first(count),
                           .strides = std::span(strides).first(count)};
  const std::vector<Axis> axes = axes_of(leading);
  if (axes.size() > Rows::kMostAxes) {
    throw ValueError(cat(label, " has strides ", shape_text(strides), ", expected at most ",
                         Rows::kMostAxes, " axes that are out of order; make it contiguous"));
  }
  Rows rows{.data = tensor.data,
            .axes = {{leading.size(), 1}},
            .step = count < strides.size() ? strides.back() : 1,
            .rank = std::max(static_cast<std::int32_t>(axes.size()), 1),
            .scalar = scalar_of(tensor.dtype).value_or(Scalar::kFloat32)};
  std::ranges::copy(axes, rows.axes);
  if (leading.size() == 1) rows.axes[0].stride = 0;
  return rows;
}

}  // namespace

Ids ids_of(const ErrorLabel& label, const TensorView& tensor, Device device) {
  check_dtype(label, tensor.dtype, {kInt64, kInt32});
  check_device(label, tensor, device);
  check_memory(label, tensor);
  if (is_misaligned(tensor)) throw ValueError(cat(label, " is not aligned to its elements"));
  if (tensor.size() >= std::int64_t{1} << 31)
    throw ValueError(cat(label, " has ", tensor.size(), " elements, expected fewer than 2^31"));
  return {over_axes(label, tensor, tensor.shape.size()), tensor.size(), tensor.dtype == kInt64};
}

Rows rows_of(const ErrorLabel& label, const TensorView& tensor, Device device,
             std::span<const std::int64_t> leading, std::int64_t width) {
  check_operand(label, tensor);
  check_device(label, tensor, device);
  Shape shape(leading.begin(), leading.end());
  shape.push_back(width);
  check_shape(label, tensor, shape);
  return over_axes(label, tensor, leading.size());
}

Rows scalars_of(const ErrorLabel& label, const TensorView& tensor, Device device,
                std::span<const std::int64_t> shape) {
  check_operand(label, tensor);
  check_device(label, tensor, device);
  check_shape(label, tensor, shape);
  return over_axes(label, tensor, shape.size());
}

void check_output(const ErrorLabel& label, const TensorView& tensor, DType dtype) {
  check_dtype(label, tensor.dtype, {dtype});
  if (tensor.read_only || !is_row_major(tensor))
    throw ValueError(cat(label, " is read-only or strided, expected writable, contiguous memory"));
}

float* floats_of(const ErrorLabel& label, const TensorView& tensor, Device device,
                 std::span<const std::int64_t> shape) {
  scalars_of(label, tensor, device, shape);
  check_output(label, tensor, kFloat32);
  return static_cast<float*>(tensor.data);
}

void check_apart(const ErrorLabel& label, const TensorView& written, const TensorView& read) {
  if (extent_of(written).overlaps(extent_of(read)))
    throw ValueError(cat(label, " overlaps an input, expected memory of its own"));
}

void check_smoothing(std::string_view call, double label_smoothing) {
  if (!(label_smoothing >= 0 && label_smoothing <= 1))
    throw ValueError(cat(call, ": label_smoothing is ", label_smoothing, ", expected 0 to 1"));
}

}  // namespace shardstep
