// Strided and converting copies, which serve set-up and never the step.
#include <algorithm>

#include "runtime/cuda_backend.hpp"

namespace shardstep::cuda {
namespace {

__global__ __launch_bounds__(kThreads) void copy_kernel(CopyArgs args) {
  const std::int64_t stride = std::int64_t{gridDim.x} * kThreads;
  for (std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x; i < args.count;
       i += stride) {
    copy_element(args, i);
  }
}

}  // namespace

void CudaBackend::copy(const CopyArgs& args, Stream stream) {
  launch(copy_kernel, std::min<std::int64_t>((args.count + kThreads - 1) / kThreads, 1 << 16), args,
         stream);
}

}  // namespace shardstep::cuda
