// Checks the tensors of the vocabulary's calls, and describes them to the kernels.
#pragma once

#include "base/checks.hpp"
#include "kernels/ids.hpp"

namespace shardstep {

// int32 or int64, on `device`, and fewer than 2^31.
Ids ids_of(const ErrorLabel& label, const TensorView& tensor, Device device);
// A floating tensor on `device`, whose shape is `leading` and then `width`.
Rows rows_of(const ErrorLabel& label, const TensorView& tensor, Device device,
             std::span<const std::int64_t> leading, std::int64_t width);
// The same with one element in each row, and no axis for it.
Rows scalars_of(const ErrorLabel& label, const TensorView& tensor, Device device,
                std::span<const std::int64_t> shape);

// Of that dtype, writable and row-major.
void check_output(const ErrorLabel& label, const TensorView& tensor, DType dtype);
// The elements of such a float32 tensor, of that shape and on `device`.
float* floats_of(const ErrorLabel& label, const TensorView& tensor, Device device,
                 std::span<const std::int64_t> shape);
void check_apart(const ErrorLabel& label, const TensorView& written, const TensorView& read);
void check_smoothing(std::string_view call, double label_smoothing);

}  // namespace shardstep
