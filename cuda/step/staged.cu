// Points the tables at the piece of offloaded state that the next kernels work on.
#include "runtime/cuda_backend.hpp"

namespace shardstep::cuda {
namespace {

static_assert(RetargetArgs::kMostRows <= kThreads && sizeof(RetargetArgs) <= 4096);

__global__ __launch_bounds__(kThreads) void retarget_kernel(
    const __grid_constant__ RetargetArgs args) {
  if (threadIdx.x < args.count) retarget_row(args, threadIdx.x);
}

}  // namespace

void CudaBackend::retarget(const RetargetArgs& args, Stream stream) {
  launch(retarget_kernel, 1, args, stream);
}

}  // namespace shardstep::cuda
