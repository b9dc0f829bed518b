// AdamW over every tensor in one launch.
#include "step/access.cuh"

namespace shardstep::cuda {
namespace {

// Short blocks keep the card's accesses close together. Shorter ones still would spend their time
// on the tables.
constexpr int kBlocksPerChunk = 4;

template <class W, class G, class Place>
__device__ void update_quad(const Update& update, const TensorRow& row, const View& gradient,
                            Place place) {
  const bool amsgrad = row.max_second_moment != nullptr;
  const auto raw = place.in(gradient).template load<G>(gradient.data);
  Weights<W, Place> weights(row, place);
  auto first = place.template load<float>(row.first_moment);
  auto second = place.template load<float>(row.second_moment);
  auto maximum = amsgrad ? place.template load<float>(row.max_second_moment) : Quad<float>{};
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    adamw_moments(update, widen(raw[lane]), first[lane], second[lane]);
    maximum[lane] = amsgrad ? amsgrad_maximum(maximum[lane], second[lane]) : second[lane];
    weights.set(lane, adamw_weight(update, weights.get(lane), first[lane], maximum[lane]));
  }
  weights.store(row);
  place.store(row.first_moment, first);
  place.store(row.second_moment, second);
  if (amsgrad) place.store(row.max_second_moment, maximum);
}

__global__ __launch_bounds__(kThreads, 5) void adamw_kernel(AdamWArgs args) {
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
          update_quad<W, G>(update, row, gradient, place);
        }
      });
    });
  });
}

}  // namespace

void CudaBackend::adamw(const AdamWArgs& args, Stream stream) {
  launch(adamw_kernel, args.chunks.count * kBlocksPerChunk, args, stream);
}

}  // namespace shardstep::cuda
