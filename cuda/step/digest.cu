// A tensor's digest: each block sums one part, and writes it to the host.
#include <cub/block/block_reduce.cuh>

#include "runtime/cuda_backend.hpp"

namespace shardstep::cuda {
namespace {

__global__ __launch_bounds__(kThreads) void digest_kernel(DigestArgs args) {
  using Reduce = cub::BlockReduce<std::uint64_t, kThreads>;
  __shared__ Reduce::TempStorage storage;
  const std::uint64_t sum =
      Reduce(storage).Sum(args.sum(blockIdx.x, static_cast<int>(threadIdx.x), kThreads));
  if (threadIdx.x == 0) args.parts[blockIdx.x] = sum;
}

}  // namespace

void CudaBackend::digest(const DigestArgs& args, Stream stream) {
  launch(digest_kernel, args.part_count(), args, stream);
}

}  // namespace shardstep::cuda
