// The tracked norms of weights that no update kernel reads.
#include "step/changes.cuh"

namespace shardstep::cuda {
namespace {

__global__ __launch_bounds__(kThreads) void weigh_kernel(WeighArgs args) {
  const Chunk chunk = args.chunks.list[blockIdx.x];
  if (args.tables.updates[chunk.item].active) return;
  const TensorRow row = args.tables.tensors[chunk.item];
  ChangeSums<true> sums;
  dispatch_master(row.format, [&]<class Format>(Format) {
    for (int quad = 0; quad < quads_in(chunk); ++quad) {
      const Weights<Format, Lanes> weights(row, place_of<Lanes>(chunk, quad));
#pragma unroll
      for (int lane = 0; lane < 4; ++lane) sums.add(weights.get(lane), weights.get(lane));
    }
  });
  sums.submit(args.tables.tracking, chunk.item);
}

}  // namespace

void CudaBackend::weigh_idle(const WeighArgs& args, Stream stream) {
  launch(weigh_kernel, args.chunks.count, args, stream);
}

}  // namespace shardstep::cuda
