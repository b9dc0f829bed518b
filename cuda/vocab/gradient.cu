// The lookup's gradient: sums each piece of tokens, and then the pieces of each long run.
#include <algorithm>
#include <map>

#include "vocab/pieces.cuh"

namespace shardstep::cuda {
namespace {

// The host does not know how long the lists are, so this many blocks stride through them.
constexpr std::int64_t kMostBlocks = 8192;
constexpr int kWarps = kThreads / 32;
constexpr int kJoinedColumns = 128;
constexpr int kJoinedAtOnce = 8;

struct Job {
  VocabGradientArgs args;
  Pieces pieces;
  Tiling tiling;
};

// A thread's share of a tile of a row.
template <int kCount>
struct Share {
  Pack<float, kCount> sums[Tiling::kUnits]{};
  const Tiling& tiling;
  std::int64_t tile;

  // Calls `body(i, column)` for each pack.
  template <class Body>
  __device__ void each(Body body) {
#pragma unroll
    for (int i = 0; i < Tiling::kUnits; ++i) {
      if (tiling.unit(tile, i) < tiling.units) body(i, tiling.unit(tile, i) * kCount);
    }
  }

  template <class T>
  __device__ void add(const T* row, std::int64_t step) {
    Pack<T, kCount> packs[Tiling::kUnits]{};
    each([&](int i, std::int64_t column) {
      packs[i] = Pack<T, kCount>::at(row + offset(column, step));
    });
#pragma unroll
    for (int i = 0; i < Tiling::kUnits * kCount; ++i)
      sums[i / kCount].values[i % kCount] += widen(packs[i / kCount].values[i % kCount]);
  }

  template <class T>
  __device__ void prefetch(const T* row, std::int64_t step) {
    each([&](int /*i*/, std::int64_t column) {
      asm volatile("prefetch.global.L2 [%0];" : : "l"(row + offset(column, step)));
    });
  }

  template <class T>
  __device__ void store(T* row, std::int64_t step) {
    each([&](int i, std::int64_t column) {
      Pack<T, kCount>::at(row + offset(column, step)) = narrowed<T>(sums[i]);
    });
  }

  __device__ static std::int64_t offset(std::int64_t column, std::int64_t step) {
    return kCount > 1 ? column : column * step;
  }
};

template <class G, class T, int kCount>
__global__ __launch_bounds__(kThreads, 3) void sum_kernel(const __grid_constant__ Job job) {
  const VocabGradientArgs& args = job.args;
  const std::int64_t tiles = job.tiling.tiles;
  for (std::int64_t block = blockIdx.x; block < job.tiling.groups(job.pieces.size()) * tiles;
       block += gridDim.x) {
    const std::int64_t index = job.tiling.row(block / tiles);
    if (index >= job.pieces.size()) continue;
    const Piece piece = job.pieces[index];
    Share<kCount> share{.tiling = job.tiling, .tile = block % tiles};
    T* target = args.into.row<T>(piece.row);
    const bool adds = args.adds && piece.partial < 0;
    if (adds) share.prefetch(target, args.into.step);
    for (int i = piece.first; i < piece.first + piece.count; ++i)
      share.add(args.grad_out.row<const G>(job.pieces.tokens[1][i]), args.grad_out.step);
    if (adds) share.add(target, args.into.step);
    if (piece.partial < 0) {
      share.store(target, args.into.step);
    } else {
      share.store(job.pieces.partials + piece.partial * args.width, 1);
    }
  }
}

// Adds up the pieces of the long runs. The warps of a block take turns at them.
template <class T>
__global__ __launch_bounds__(kThreads, 4) void join_kernel(Job job) {
  __shared__ float shares[kWarps][kJoinedColumns];
  const VocabGradientArgs& args = job.args;
  const std::int64_t tiles = (args.width + kJoinedColumns - 1) / kJoinedColumns;
  const int warp = static_cast<int>(threadIdx.x) / 32;
  const int lane = static_cast<int>(threadIdx.x) % 32;
  for (std::int64_t block = blockIdx.x; block < job.pieces.counts->long_runs * tiles;
       block += gridDim.x) {
    const LongRun run = job.pieces.long_runs[block / tiles];
    const std::int64_t first = block % tiles * kJoinedColumns;
    float sums[kJoinedColumns / 32]{};
    for (int piece = warp; piece < run.pieces; piece += kWarps * kJoinedAtOnce) {
      // Loaded first, so that they are all in flight together.
      float values[kJoinedAtOnce][kJoinedColumns / 32]{};
#pragma unroll
      for (int turn = 0; turn < kJoinedAtOnce; ++turn) {
        const int next = piece + turn * kWarps;
        const float* partial =
            job.pieces.partials + (run.first_partial + next) * args.width + first;
#pragma unroll
        for (int i = 0; i < kJoinedColumns / 32; ++i) {
          if (next < run.pieces && first + 32 * i + lane < args.width)
            values[turn][i] = partial[32 * i + lane];
        }
      }
#pragma unroll
      for (const auto& turn : values) {
#pragma unroll
        for (int i = 0; i < kJoinedColumns / 32; ++i) sums[i] += turn[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kJoinedColumns / 32; ++i) shares[warp][32 * i + lane] = sums[i];
    __syncthreads();
    if (threadIdx.x < kJoinedColumns && first + threadIdx.x < args.width) {
      float total = 0;
      for (const auto& share : shares) total += share[threadIdx.x];
      T& target = args.into.row<T>(run.row)[(first + threadIdx.x) * args.into.step];
      target = narrow<T>(args.adds ? total + widen(target) : total);
    }
    __syncthreads();
  }
}

// An urgent stream for each thread and device, which is never destroyed.
struct Aside {
  Stream stream;
  cudaEvent_t event = nullptr;

  static const Aside& on_current(int device) {
    thread_local std::map<int, Aside> all;
    Aside& aside = all[device];
    if (aside.event == nullptr) {
      cudaStream_t made = nullptr;
      check(cudaStreamCreateWithPriority(&made, cudaStreamNonBlocking, -100), "creating a stream");
      aside.stream = {made};
      check(cudaEventCreateWithFlags(&aside.event, cudaEventDisableTiming), "creating an event");
    }
    return aside;
  }

  void order(Stream first, Stream second) const {
    check(cudaEventRecord(event, native(first)), "recording an event");
    check(cudaStreamWaitEvent(native(second), event, 0), "ordering two streams");
  }
};

}  // namespace

std::int64_t CudaBackend::vocab_scratch_bytes(std::int64_t tokens, std::int64_t width) {
  const DeviceScope scope(index_);
  return Pieces(nullptr, tokens, width).bytes;
}

void CudaBackend::vocab_gradient(const VocabGradientArgs& args, Stream stream) {
  const DeviceScope scope(index_);
  const std::int64_t tokens = args.ids.count;
  // The sort is a chain of small kernels, which a large table's zeros have time to hide.
  const Aside* aside = nullptr;
  if (!args.adds && args.into_bytes() >= 64 << 20) {
    aside = &Aside::on_current(index_);
    aside->order(stream, aside->stream);
  }
  if (!args.adds) clear(args.into.data, args.into_bytes(), stream);
  const bool packed = has_packs(args.grad_out, args.width) && has_packs(args.into, args.width);
  const Job job{args, Pieces(args.scratch, tokens, args.width),
                Tiling(packed ? args.width / kPackSize : args.width, 128)};
  if (tokens > 0) cut_into_pieces(args, job.pieces, aside != nullptr ? aside->stream : stream);
  if (aside != nullptr) aside->order(aside->stream, stream);

  dispatch(args.into.scalar, [&]<class T>(T) {
    dispatch(args.grad_out.scalar, [&]<class G>(G) {
      launch(packed ? sum_kernel<G, T, kPackSize> : sum_kernel<G, T, 1>,
             std::min(job.tiling.groups(tokens) * job.tiling.tiles, kMostBlocks), job, stream);
    });
    const std::int64_t tiles = (args.width + kJoinedColumns - 1) / kJoinedColumns;
    launch(join_kernel<T>, std::min(tokens / (kRowsPerPiece + 1) * tiles, kMostBlocks / 4), job,
           stream);
  });
}

}  // namespace shardstep::cuda
