// An element-wise rule over all its tensors in one launch.
#include "rules/registry.hpp"
#include "step/access.cuh"

namespace shardstep::cuda {
namespace {

// Short blocks keep the card's accesses close together. Shorter ones still would spend their time
// on the tables.
constexpr int kBlocksPerChunk = 4;

template <class Traits, class W, class G, class Place>
__device__ void update_quad(const Update& update, const TensorRow& row, const View& gradient,
                            Place place) {
  const int kept = max(kFewestMomentsOf<Traits>, min(row.moments_kept(), kMostMomentsOf<Traits>));
  const auto raw = place.in(gradient).template load<G>(gradient.data);
  Weights<W, Place> weights(row, place);
  Quad<float> stored[kMostMoments]{};
#pragma unroll
  for (int i = 0; i < kMostMoments; ++i) {
    if (i < kept) stored[i] = place.template load<float>(row.moments[i]);
  }
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    Moments moments{stored[0][lane], stored[1][lane], stored[2][lane], kept};
    const float value = update.gradient(widen(raw[lane]));
    weights.set(lane, Traits::apply(update, value, weights.get(lane), moments));
    stored[0][lane] = moments.first;
    stored[1][lane] = moments.second;
    stored[2][lane] = moments.third;
  }
  weights.store(row);
#pragma unroll
  for (int i = 0; i < kMostMoments; ++i) {
    if (i < kept) place.store(row.moments[i], stored[i]);
  }
}

template <class Traits>
__global__ __launch_bounds__(kThreads, 5) void elementwise_kernel(ElementwiseArgs args) {
  const Chunk chunk = args.chunks.list[blockIdx.x / kBlocksPerChunk];
  const Update update = args.tables.updates[chunk.item];
  const TensorRow row = args.tables.tensors[chunk.item];
  const View gradient = args.tables.gradients[chunk.item];
  if (!update.active) return;
  const auto first_quad = static_cast<int>(blockIdx.x % kBlocksPerChunk);
  dispatch(row.weight.scalar, [&]<class W>(W) {
    dispatch(gradient.scalar, [&]<class G>(G) {
      const bool runs = has_runs(chunk) && has_runs<W>(row.weight) && has_runs<G>(gradient) &&
                        state_has_runs(row);
      dispatch_place(runs, [&]<class Place>(Place) {
#pragma unroll 1
        for (int quad = first_quad; quad < kQuadsPerThread; quad += kBlocksPerChunk) {
          const auto place = place_of<Place>(chunk, quad);
          if (place.count <= 0) break;
          update_quad<Traits, W, G>(update, row, gradient, place);
        }
      });
    });
  });
}

}  // namespace

void CudaBackend::elementwise(const ElementwiseArgs& args, Stream stream) {
  with_elementwise(args.rule, [&]<class Traits>(Traits) {
    launch(elementwise_kernel<Traits>, args.chunks.count * kBlocksPerChunk, args, stream);
  });
}

}  // namespace shardstep::cuda
