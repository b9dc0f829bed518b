// The gradients' magnitudes: one read of each, then a small fold.
#include "step/access.cuh"
#include "step/norms.cuh"

namespace shardstep::cuda {
namespace {

template <class G, class Place>
__device__ Magnitude measure_share(const Chunk& chunk, const View& gradient, float unscale) {
  Quad<G> raw[kQuadsPerThread];
#pragma unroll
  for (int quad = 0; quad < kQuadsPerThread; ++quad) {
    raw[quad] = place_of<Place>(chunk, quad).in(gradient).template load<G>(gradient.data);
  }
  float values[4 * kQuadsPerThread];
#pragma unroll
  for (int i = 0; i < 4 * kQuadsPerThread; ++i) values[i] = widen(raw[i / 4][i % 4]) * unscale;
  return magnitude_of(values);
}

__global__ __launch_bounds__(kThreads, 5) void measure_kernel(MeasureArgs args) {
  // Backwards, so that what the update reads first is what is left in the cache.
  const std::int64_t index = gridDim.x - 1 - blockIdx.x;
  const Chunk chunk = args.chunks.list[index];
  const View gradient = args.gradient_of(chunk);
  Magnitude own{};
  if (gradient.data != nullptr) {
    own = dispatch(gradient.scalar, [&]<class G>(G) {
      return dispatch_place(has_runs(chunk) && has_runs<G>(gradient), [&]<class Place>(Place) {
        return measure_share<G, Place>(chunk, gradient, args.unscale.value());
      });
    });
  }
  own = block_total(own);
  if (threadIdx.x == 0) args.partials[index] = own;
}

__global__ __launch_bounds__(kThreads) void fold_kernel(FoldArgs args) {
  const Magnitude own =
      block_fold(args.partials, args.bounds[blockIdx.x], args.bounds[blockIdx.x + 1]);
  if (threadIdx.x == 0) args.totals[blockIdx.x] = own;
}

}  // namespace

void CudaBackend::measure(const MeasureArgs& args, Stream stream) {
  launch(measure_kernel, args.chunks.count, args, stream);
}

void CudaBackend::fold(const FoldArgs& args, Stream stream) {
  launch(fold_kernel, args.items, args, stream);
}

}  // namespace shardstep::cuda
