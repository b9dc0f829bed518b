// An element-wise rule over all its tensors of one format, in one launch.
#include "rules/registry.hpp"
#include "step/changes.cuh"
#include "step/tabled_scales.cuh"

namespace shardstep::cuda {
namespace {

template <class Traits, class Format, class Codec, int kArrays, bool kTracks>
struct Kernel {
  static constexpr bool kStochastic = Format::kStochastic || Codec::kStochastic;
  static constexpr bool kPacked = std::is_same_v<Codec, PackedMoments>;
  // With wide state, short blocks keep the card's accesses close together. With narrow state they
  // would spend their time on the tables, and a thread must load several quads before it stores any
  // to keep enough bytes in flight.
  static constexpr int kBlocksPerChunk = kStochastic ? 1 : 4;
  static constexpr int kTogether = kPacked ? 2 : Codec::kStochastic ? 4 : 1;
  // What the registers for those allow.
  static constexpr int kResidentBlocks = kPacked || !kStochastic ? 5 : Codec::kStochastic ? 3 : 4;
  template <class Place>
  static constexpr bool kTabled = kPacked && Place::kStraight;
  using Stored = typename Codec::Stored;

  // One quad of a tensor and its state, between a load and a store.
  template <class G, class Place>
  struct Elements {
    Quad<G> gradient;
    Weights<Format, Place> weights;
    Quad<Stored> stored[kMostMoments]{};
  };

  __device__ Kernel(const ElementwiseArgs& args, const Chunk& own)
      : chunk(own),
        update(args.tables.updates[own.item]),
        row(args.tables.tensors[own.item]),
        gradient(args.tables.gradients[own.item]) {}

  template <class G, class Place>
  __device__ Elements<G, Place> load(int quad) const {
    const auto place = place_of<Place>(chunk, quad);
    Elements<G, Place> own{place.in(gradient).template load<G>(gradient.data), {row, place}};
#pragma unroll
    for (int i = 0; i < kArrays; ++i) own.stored[i] = place.template load<Stored>(row.moments[i]);
    return own;
  }

  template <class G, class Place>
  __device__ void step(Elements<G, Place>& own) {
    using Coding = std::conditional_t<kTabled<Place>, BasicPackedMoments<TabledScales>, Codec>;
    auto& [raw, weights, stored] = own;
    auto& [a, b, c] = stored;
    Quad<Noise> noise{};
    if constexpr (kStochastic) noise = weights.place().noise(row, update.noise_key);
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      Moments moments = Coding::decode(a[lane], b[lane], c[lane], kArrays);
      const float weight = Traits::template apply<typename Codec::Math>(
          update, update.gradient(widen(raw[lane])), weights.get(lane), moments);
      sums.set(weights, lane, weight, noise[lane]);
      Coding::encode(moments, noise[lane], a[lane], b[lane], c[lane]);
    }
    weights.store(row);
#pragma unroll
    for (int i = 0; i < kArrays; ++i) weights.place().store(row.moments[i], stored[i]);
  }

  template <class G, class Place, int kQuads>
  __device__ void run() {
    const int start = static_cast<int>(blockIdx.x % kBlocksPerChunk) * kQuads;
#pragma unroll 1
    for (int first = start; first < kQuadsPerThread; first += kBlocksPerChunk * kQuads) {
      if (place_of<Place>(chunk, first).count <= 0) break;
      Elements<G, Place> quads[kQuads];
#pragma unroll
      for (int i = 0; i < kQuads; ++i) quads[i] = load<G, Place>(first + i);
      if constexpr (kTabled<Place>) {
        if (first == start) TabledScales::fill();  // While the loads are on their way.
      }
#pragma unroll
      for (int i = 0; i < kQuads; ++i) step(quads[i]);
    }
  }

  Chunk chunk;
  Update update;
  TensorRow row;
  View gradient;
  ChangeSums<kTracks> sums;
};

template <class Own, class Weight>
__global__ __launch_bounds__(kThreads,
                             Own::kResidentBlocks) void elementwise_kernel(ElementwiseArgs args) {
  Own own(args, args.chunks.list[blockIdx.x / Own::kBlocksPerChunk]);
  if (!own.update.active) return;
  dispatch(own.gradient.scalar, [&]<class G>(G) {
    const bool runs = has_runs(own.chunk) && own.row.whole_quads && has_runs<G>(own.gradient) &&
                      has_runs<Weight>(own.row.weight);
    // Only packed moments are bound by their instructions, so only they have a path with fewer.
    if constexpr (Own::kPacked) {
      if (runs && is_straight(own.chunk, own.row) && own.update.is_plain()) {
        own.update.assume_plain();
        return own.template run<G, Straight, 2 * Own::kTogether>();
      }
    }
    runs ? own.template run<G, Run, Own::kTogether>() : own.template run<G, Lanes, 1>();
  });
  own.sums.submit(args.tables.tracking, own.chunk.item);
}

}  // namespace

void CudaBackend::elementwise(const ElementwiseArgs& args, Stream stream) {
  with_elementwise(args.rule, [&]<class Traits>(Traits) {
    dispatch_master(args.format, [&]<class Format>(Format) {
      dispatch_arrays<Traits>(args.format, [&]<class Codec, int kArrays>(Codec, Constant<kArrays>) {
        using Plain = Kernel<Traits, Format, Codec, kArrays, false>;
        using Tracked = Kernel<Traits, Format, Codec, kArrays, true>;
        using Weight = typename Format::Weight;
        launch(args.tables.tracking.totals != nullptr ? elementwise_kernel<Tracked, Weight>
                                                      : elementwise_kernel<Plain, Weight>,
               args.chunks.count * Plain::kBlocksPerChunk, args, stream);
      });
    });
  });
}

}  // namespace shardstep::cuda
