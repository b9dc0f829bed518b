// Muon's passes over memory, before and after its matrix products.
#include "step/changes.cuh"

namespace shardstep::cuda {
namespace {

// A thread loads this many quads before it stores any, to keep enough reads in flight.
template <class Place>
constexpr int kTogether = Place::kStraight ? 4 : 2;

struct Portion : MuonChunk {
  // Calls `body` with the type of place to use for `view`, whose elements are T.
  template <class T, class Body>
  __device__ void dispatch_on(const View& view, Body body) const {
    const bool runs = has_runs(chunk) && row.whole_quads &&
                      (matrix.origin | matrix.scratch_origin | matrix.cols | matrix.pitch) % 4 == 0;
    if (!runs || !has_runs<T>(view)) return body(Lanes{});
    is_straight(chunk, row) && matrix.unbroken() ? body(Straight{}) : body(Run{});
  }

  // The same for the gradient, after its type and that of the momentum's format.
  template <class Body>
  __device__ void dispatch_on_gradient(Body body) const {
    dispatch(gradient.scalar, [&]<class G>(G type) {
      dispatch_moments<false>(row.format.moments, [&](auto codec) {
        dispatch_on<G>(gradient, [&](auto place) { body(type, codec, place); });
      });
    });
  }

  template <class Place>
  __device__ Place in_tensor(int quad) const {
    return place_of<Place>(chunk, quad).map([&](std::int64_t i) {
      return Place::kStraight ? matrix.origin + i : matrix.in_tensor(i);
    });
  }

  template <class Place>
  __device__ Place in_scratch(int quad) const {
    return place_of<Place>(chunk, quad).map([&](std::int64_t i) {
      return Place::kStraight ? matrix.scratch_origin + i : matrix.in_scratch(i);
    });
  }

  // Calls `body` with the type of place, the number and the U of each two quads, after folding the
  // gradient into the momentum if `kAdvance`. Past the end of the chunk U is zero.
  template <bool kAdvance, class Body>
  __device__ void each_direction(Body body) const {
    const bool has_momentum = row.moments[0] != nullptr;
    dispatch_on_gradient([&]<class G, class Codec, class Place>(G, Codec, Place) {
      using Stored = typename Codec::Stored;
#pragma unroll 1
      for (int first = 0; first < quads_in(chunk); first += kTogether<Place>) {
        Place places[kTogether<Place>];
        Quad<G> raw[kTogether<Place>];
        Quad<Stored> momenta[kTogether<Place>]{};
#pragma unroll
        for (int quad = 0; quad < kTogether<Place>; ++quad) {
          places[quad] = in_tensor<Place>(first + quad);
          raw[quad] = places[quad].in(gradient).template load<G>(gradient.data);
          if (has_momentum) momenta[quad] = places[quad].template load<Stored>(row.moments[0]);
        }
        float values[8];
#pragma unroll
        for (int quad = 0; quad < kTogether<Place>; ++quad) {
          Quad<Noise> noise{};
          if constexpr (kAdvance && Codec::kStochastic)
            noise = places[quad].noise(row, update.noise_key);
#pragma unroll
          for (int lane = 0; lane < 4; ++lane) {
            Stored& momentum = momenta[quad][lane];
            const float given = widen(raw[quad][lane]);
            const float value = update.gradient(given);
            if constexpr (kAdvance) advance_momentum<Codec>(update, value, noise[lane], momentum);
            values[quad % 2 * 4 + lane] =
                has_momentum ? muon_direction(update, value, widen(momentum)) : given;
          }
          if (kAdvance && has_momentum) places[quad].store(row.moments[0], momenta[quad]);
          if (quad % 2 == 1) body(Place{}, first + quad - 1, values);
        }
      }
    });
  }

  template <class Place, class Scale>
  __device__ void store(int first, const float (&direction)[8], void* scratch, Scale scale) const {
#pragma unroll
    for (int quad = 0; quad < 2; ++quad) {
      Quad<Float16> packed;
#pragma unroll
      for (int lane = 0; lane < 4; ++lane)
        packed[lane] = narrow<Float16>(scale(direction[4 * quad + lane]));
      in_scratch<Place>(first + quad).store(scratch, packed);
    }
  }

  __device__ void pack(void* scratch, Factor normaliser) const {
    if (update.active) {
      each_direction<false>([&]<class Place>(Place, int first, const float (&direction)[8]) {
        store<Place>(first, direction, scratch,
                     [&](float value) { return normaliser.times(value); });
      });
    } else {
      for (int first = 0; first < quads_in(chunk); ++first)
        in_scratch<Lanes>(first).store(scratch, Quad<Float16>{});
    }
  }
};

template <bool kPacks>
__global__ __launch_bounds__(kThreads, 4) void momentum_kernel(MuonArgs args) {
  // Backwards, so that what is packed first is what is left in the cache.
  const std::int64_t index = gridDim.x - 1 - blockIdx.x;
  const Portion portion{{args, index}};
  Magnitude own{};
  if (portion.update.active) {
    const float guess = kPacks ? muon_guess(portion) : 0;
    portion.each_direction<true>([&]<class Place>(Place, int first, const float (&direction)[8]) {
      own.merge(magnitude_of(direction));
      if constexpr (kPacks) {
        portion.store<Place>(first, direction, args.scratch.data,
                             [&](float value) { return value * guess; });
      }
    });
  }
  own = block_total(own);
  if (threadIdx.x == 0) args.partials[index] = own;
}

__global__ __launch_bounds__(kThreads, 4) void pack_kernel(MuonArgs args) {
  const Portion portion{{args, blockIdx.x}};
  __shared__ float shared[2];
  if (threadIdx.x == 0) {
    const Factor once = muon_normaliser(args, portion);
    shared[0] = once.rest;
    shared[1] = once.power;
  }
  __syncthreads();
  portion.pack(args.scratch.data, {shared[0], shared[1]});
}

// Each of a matrix's blocks finds its norm anew, and then mostly has nothing to do.
constexpr int kRepackBlocks = 16;

__global__ __launch_bounds__(kThreads, 4) void repack_kernel(RepackArgs args) {
  const std::int64_t matrix = blockIdx.x / kRepackBlocks;
  const std::int64_t begin = args.bounds[matrix];
  const std::int64_t end = args.bounds[matrix + 1];
  const Magnitude found = block_fold(args.all.partials, begin, end);
  __shared__ float shared[2];
  bool holds = false;
  if (threadIdx.x == 0) {
    const MuonChunk first(args.all, begin);
    holds = guess_holds(first, found);
    const double factor = holds ? muon_scale(first.update, found.squares) / muon_guess(first) : 1;
    if (blockIdx.x % kRepackBlocks == 0) {
      args.factors[matrix] = static_cast<float>(factor);
      args.squared_factors[matrix] = static_cast<float>(factor * factor);
    }
    const Factor once = muon_normaliser(first.update, found.squares);
    shared[0] = once.rest;
    shared[1] = once.power;
  }
  if (__syncthreads_or(holds)) return;
  for (std::int64_t i = begin + blockIdx.x % kRepackBlocks; i < end; i += kRepackBlocks)
    Portion{{args.all, i}}.pack(args.all.scratch.data, {shared[0], shared[1]});
}

template <class Format, class Place, class Sums>
__device__ void apply_chunk(const Portion& portion, const void* scratch, Sums& sums) {
#pragma unroll 1
  for (int first = 0; first < quads_in(portion.chunk); first += kTogether<Place>) {
    Quad<Float16> stored[kTogether<Place>];
    Weights<Format, Place> weights[kTogether<Place>];
#pragma unroll
    for (int quad = 0; quad < kTogether<Place>; ++quad) {
      stored[quad] = portion.in_scratch<Place>(first + quad).template load<Float16>(scratch);
      weights[quad] = {portion.row, portion.in_tensor<Place>(first + quad)};
    }
#pragma unroll
    for (int quad = 0; quad < kTogether<Place>; ++quad) {
      Quad<Noise> noise{};
      if constexpr (Format::kStochastic)
        noise = weights[quad].place().noise(portion.row, portion.update.noise_key);
#pragma unroll
      for (int lane = 0; lane < 4; ++lane) {
        const float weight = muon_weight(portion.update, portion.matrix.lr_scale,
                                         weights[quad].get(lane), widen(stored[quad][lane]));
        sums.set(weights[quad], lane, weight, noise[lane]);
      }
      weights[quad].store(portion.row);
    }
  }
}

template <bool kTracks>
__global__ __launch_bounds__(kThreads, 4) void apply_kernel(MuonArgs args) {
  // Backwards, since the last product has just written the end of the scratch.
  const Portion portion{{args, gridDim.x - 1 - blockIdx.x}};
  if (!portion.update.active) return;
  ChangeSums<kTracks> sums;
  dispatch_master(portion.row.format, [&]<class Format>(Format) {
    portion.dispatch_on<typename Format::Weight>(portion.row.weight, [&]<class Place>(Place) {
      apply_chunk<Format, Place>(portion, args.scratch.data, sums);
    });
  });
  sums.submit(args.tables.tracking, portion.matrix.tensor);
}

__global__ __launch_bounds__(kThreads) void diagonal_kernel(DiagonalArgs args) {
  const std::int64_t row = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (row >= args.batch * args.n) return;
  Float16& element = static_cast<Float16*>(args.matrices)[row * args.n + row % args.n];
  element = narrow<Float16>(widen(element) + args.value);
}

}  // namespace

void CudaBackend::muon_momentum(const MuonArgs& args, Stream stream) {
  launch(args.scratch.data != nullptr ? momentum_kernel<true> : momentum_kernel<false>,
         args.chunks.count, args, stream);
}

void CudaBackend::muon_pack(const MuonArgs& args, Stream stream) {
  launch(pack_kernel, args.chunks.count, args, stream);
}

void CudaBackend::muon_repack(const RepackArgs& args, Stream stream) {
  launch(repack_kernel, args.count * kRepackBlocks, args, stream);
}

void CudaBackend::muon_apply(const MuonArgs& args, Stream stream) {
  launch(args.tables.tracking.totals != nullptr ? apply_kernel<true> : apply_kernel<false>,
         args.chunks.count, args, stream);
}

void CudaBackend::add_diagonal(const DiagonalArgs& args, Stream stream) {
  launch(diagonal_kernel, (args.batch * args.n + kThreads - 1) / kThreads, args, stream);
}

}  // namespace shardstep::cuda
