// An element-wise rule over all its tensors of one format, in one launch.
#include "rules/registry.hpp"
#include "step/access.cuh"

#ifndef TUNE_BLOCKS
#define TUNE_BLOCKS 2
#define TUNE_TOGETHER 2
#define TUNE_RESIDENT 4
#endif

namespace shardstep::cuda {
namespace {

// How the threads share the work. Short blocks keep the card's accesses close together, and shorter
// ones still would spend their time on the tables. With narrow state, a thread must load several
// quads before it stores any to keep enough bytes in flight.
template <class Format, class Codec>
struct Tuning {
  static constexpr bool kStochastic = Format::kStochastic || Codec::kStochastic;
  static constexpr int kBlocksPerChunk = Codec::kStochastic ? TUNE_BLOCKS : 4;
  static constexpr int kTogether = Codec::kStochastic ? TUNE_TOGETHER : 1;
  static constexpr int kResidentBlocks = kStochastic ? TUNE_RESIDENT : 5;
};

// One quad of a tensor and its state, between a load and a store.
template <class Traits, class Format, class Codec, class Place>
class Elements {
 public:
  Elements() = default;
  __device__ Elements(const TensorRow& row, const Place& place) : weights_(row, place) {
#pragma unroll
    for (int i = 0; i < kMostArrays<Traits, Codec>; ++i) {
      if (i < arrays(row)) stored_[i] = place.template load<Stored>(row.moments[i]);
    }
  }

  __device__ const Place& place() const { return weights_.place(); }

  __device__ void step(const Update& update, const TensorRow& row, const Quad<float>& gradient) {
    Quad<Noise> noise{};
    if constexpr (Tuning<Format, Codec>::kStochastic) noise = place().noise(row, update.noise_key);
    auto& [a, b, c] = stored_;
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      Moments moments = Codec::decode(a[lane], b[lane], c[lane], arrays(row));
      const float weight = Traits::template apply<typename Codec::Math>(
          update, update.gradient(gradient[lane]), weights_.get(lane), moments);
      weights_.set(lane, weight, noise[lane]);
      Codec::encode(moments, noise[lane], a[lane], b[lane], c[lane]);
    }
    weights_.store(row);
#pragma unroll
    for (int i = 0; i < kMostArrays<Traits, Codec>; ++i) {
      if (i < arrays(row)) place().store(row.moments[i], stored_[i]);
    }
  }

 private:
  using Stored = typename Codec::Stored;

  __device__ static int arrays(const TensorRow& row) {
    return max(kFewestArrays<Traits, Codec>,
               min(int{row.moments_kept}, kMostArrays<Traits, Codec>));
  }

  Weights<Format, Place> weights_;
  Quad<Stored> stored_[kMostMoments]{};
};

template <class Traits, class Format, class Codec, class Place>
__device__ void step_chunk(const Chunk& chunk, const Update& update, const TensorRow& row,
                           const View& gradient) {
  constexpr int kBlocks = Tuning<Format, Codec>::kBlocksPerChunk;
  constexpr int kTogether = std::is_same_v<Place, Run> ? Tuning<Format, Codec>::kTogether : 1;
  const int start = static_cast<int>(blockIdx.x % kBlocks) * kTogether;
#pragma unroll 1
  for (int first = start; first < quads_in(chunk); first += kBlocks * kTogether) {
    Elements<Traits, Format, Codec, Place> quads[kTogether];
    Quad<float> values[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) quads[i] = {row, place_of<Place>(chunk, first + i)};
    // These come last, since widening waits for them.
    dispatch(gradient.scalar, [&]<class G>(G) {
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const auto raw = quads[i].place().in(gradient).template load<G>(gradient.data);
        values[i] = {widen(raw[0]), widen(raw[1]), widen(raw[2]), widen(raw[3])};
      }
    });
#pragma unroll
    for (int i = 0; i < kTogether; ++i) quads[i].step(update, row, values[i]);
  }
}

template <class Traits, class Format, class Codec>
__global__ __launch_bounds__(
    kThreads,
    Tuning<Format, Codec>::kResidentBlocks) void elementwise_kernel(ElementwiseArgs args) {
  const Chunk chunk = args.chunks.list[blockIdx.x / Tuning<Format, Codec>::kBlocksPerChunk];
  const Update update = args.tables.updates[chunk.item];
  const TensorRow row = args.tables.tensors[chunk.item];
  const View gradient = args.tables.gradients[chunk.item];
  if (!update.active) return;
  bool runs = has_runs(chunk) && has_runs<typename Format::Weight>(row.weight) &&
              state_has_runs(row) &&
              dispatch(gradient.scalar, [&]<class G>(G) { return has_runs<G>(gradient); });
  if constexpr (Tuning<Format, Codec>::kStochastic) runs = runs && noise_has_runs(row);
  dispatch_place(runs, [&]<class Place>(Place) {
    step_chunk<Traits, Format, Codec, Place>(chunk, update, row, gradient);
  });
}

}  // namespace

void CudaBackend::elementwise(const ElementwiseArgs& args, Stream stream) {
  with_elementwise(args.rule, [&]<class Traits>(Traits) {
    dispatch_master(args.format, [&]<class Format>(Format) {
      dispatch_moments<Traits::kPacks>(args.format.moments, [&]<class Codec>(Codec) {
        launch(elementwise_kernel<Traits, Format, Codec>,
               args.chunks.count * Tuning<Format, Codec>::kBlocksPerChunk, args, stream);
      });
    });
  });
}

}  // namespace shardstep::cuda
