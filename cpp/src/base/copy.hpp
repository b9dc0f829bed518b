// New tensors, and copies between any two layouts, dtypes and devices.
#pragma once

#include <string_view>

#include "base/backend.hpp"
#include "shardstep/tensor.hpp"

namespace shardstep {

// Tests put GPUs of their own here.
using Backends = Backend& (*)(Device);

Tensor uninitialised(std::string_view call, const Shape& shape, DType dtype, Device device,
                     Backends backends = backend_for);

inline bool on_two_gpus(const Tensor& a, const Tensor& b) {
  return a.device().is_cuda() && b.device().is_cuda() && a.device() != b.device();
}

// Copies behind the work on `stream`, which may be either GPU's, and returns when it is done.
void copy_elements(const Tensor& to, const Tensor& from, Stream stream,
                   Backends backends = backend_for);

}  // namespace shardstep
