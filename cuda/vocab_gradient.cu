// The lookup's gradient. A stable sort brings each id's tokens together, and each such run is cut
// into pieces, so that a frequent id is shared among blocks. Atomics only hand out places in lists:
// the order of every sum follows from the ids alone.
#include <algorithm>
#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "layout.hpp"
#include "rows.cuh"

namespace shardstep::cuda {
namespace {

// The host does not know how long the lists are, so this many blocks stride through them.
constexpr std::int64_t kMostBlocks = 8192;
constexpr int kWarps = kThreads / 32;
constexpr int kJoinedColumns = 128;

struct alignas(16) Piece {
  std::int32_t first;  // In sorted order.
  std::int32_t count;
  std::int32_t row;
  std::int32_t partial;  // Where its sum goes, or negative if it is its run's only piece.
};

struct LongRun {
  std::int32_t row;
  std::int32_t first_partial;
  std::int32_t pieces;
};

struct Counts {
  std::int32_t pieces;
  std::int32_t partials;
  std::int32_t long_runs;
};

struct Scratch {
  Counts* counts;
  std::uint32_t* keys[2];  // A row, or one past the last for a token that adds nothing.
  std::int32_t* tokens[2];
  Piece* pieces;
  LongRun* long_runs;
  float* partials;
  char* for_sort;
  std::size_t sort_bytes = 0;
  std::int64_t bytes = 0;

  Scratch(void* memory, std::int64_t count, std::int64_t width) {
    const auto take = [&]<class T>(T*& array, std::int64_t size) {
      array = reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(memory) + bytes);
      bytes += round_up(size * static_cast<std::int64_t>(sizeof(T)), 256);
    };
    take(counts, 1);
    for (std::uint32_t*& array : keys) take(array, count);
    for (std::int32_t*& array : tokens) take(array, count);
    take(pieces, count);
    take(long_runs, count / kRowsPerPiece);
    take(partials, 2 * (count / kRowsPerPiece) * width);
    sort(nullptr, count, 32, {});
    take(for_sort, static_cast<std::int64_t>(sort_bytes));
  }

  void sort(void* memory, std::int64_t count, int bits, Stream stream) {
    check(
        cub::DeviceRadixSort::SortPairs(memory, sort_bytes, keys[0], keys[1], tokens[0], tokens[1],
                                        static_cast<int>(count), 0, bits, native(stream)),
        "sorting ids");
  }
};

struct Job {
  VocabGradientArgs args;
  Scratch scratch;
  Tiling tiling;

  __host__ __device__ std::uint32_t rows() const {
    return static_cast<std::uint32_t>(args.range.stop - args.range.start);
  }
};

__device__ std::int64_t thread_index() { return std::int64_t{blockIdx.x} * kThreads + threadIdx.x; }

__global__ __launch_bounds__(kThreads) void key_kernel(Job job) {
  const std::int64_t token = thread_index();
  if (token == 0) *job.scratch.counts = {};
  if (token >= job.args.ids.count) return;
  const std::int64_t id = job.args.ids[token];
  if (!job.args.range.knows(id)) sound(job.args.alarm, id);
  job.scratch.keys[0][token] =
      job.args.takes(id) ? static_cast<std::uint32_t>(id - job.args.range.start) : job.rows();
  job.scratch.tokens[0][token] = static_cast<std::int32_t>(token);
}

// Doubles its stride and then halves it, since most runs are short.
__device__ std::int64_t run_length(const std::uint32_t* keys, std::int64_t left) {
  std::int64_t stride = 1;
  while (stride < left && keys[stride] == keys[0]) stride *= 2;
  std::int64_t last = stride / 2;
  for (stride /= 4; stride > 0; stride /= 2) {
    if (last + stride < left && keys[last + stride] == keys[0]) last += stride;
  }
  return last + 1;
}

// The thread at the head of a run lists its pieces.
__global__ __launch_bounds__(kThreads) void cut_kernel(Job job) {
  const Scratch& scratch = job.scratch;
  const std::int64_t head = thread_index();
  if (head >= job.args.ids.count) return;
  const std::uint32_t* keys = scratch.keys[1] + head;
  if (keys[0] == job.rows() || (head > 0 && keys[-1] == keys[0])) return;
  const auto row = static_cast<std::int32_t>(keys[0]);
  const auto length = static_cast<std::int32_t>(run_length(keys, job.args.ids.count - head));
  const std::int32_t count = (length - 1) / kRowsPerPiece + 1;
  Piece* pieces = scratch.pieces + atomicAdd(&scratch.counts->pieces, count);
  const std::int32_t partial = count > 1 ? atomicAdd(&scratch.counts->partials, count) : -1;
  if (count > 1)
    scratch.long_runs[atomicAdd(&scratch.counts->long_runs, 1)] = {row, partial, count};
  for (std::int32_t i = 0; i < count; ++i) {
    const std::int32_t done = i * kRowsPerPiece;
    pieces[i] = {static_cast<std::int32_t>(head) + done, min(kRowsPerPiece, length - done), row,
                 partial + i};
  }
}

template <class G, int kCount>
__device__ Pack<float, kCount> sum_of(const Job& job, const Piece& piece, std::int64_t column) {
  constexpr int kBatch = 4;
  const Rows& grad_out = job.args.grad_out;
  const std::int32_t* tokens = job.scratch.tokens[1] + piece.first;
  Pack<float, kCount> sum{};
  for (int done = 0; done < piece.count; done += kBatch) {
    Pack<G, kCount> packs[kBatch]{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (done + i < piece.count)
        packs[i] =
            Pack<G, kCount>::at(grad_out.row<const G>(tokens[done + i]) + column * grad_out.step);
    }
#pragma unroll
    for (int i = 0; i < kBatch * kCount; ++i)
      sum.values[i % kCount] += widen(packs[i / kCount].values[i % kCount]);
  }
  return sum;
}

template <class G, class T, int kCount>
__global__ __launch_bounds__(kThreads, 4) void sum_kernel(Job job) {
  const VocabGradientArgs& args = job.args;
  const std::int32_t pieces = job.scratch.counts->pieces;
  for (std::int64_t block = blockIdx.x; block < job.tiling.blocks(pieces); block += gridDim.x) {
    const std::int64_t column = (job.tiling.tile(block) * kThreads + job.tiling.lane()) * kCount;
    if (job.tiling.row(block) >= pieces || column >= args.width) continue;
    const Piece piece = job.scratch.pieces[job.tiling.row(block)];
    auto& target = Pack<T, kCount>::at(args.into.row<T>(piece.row) + column * args.into.step);
    Pack<T, kCount> result{};
    if (args.adds && piece.partial < 0) result = target;
    const Pack<float, kCount> sum = sum_of<G, kCount>(job, piece, column);
    if (piece.partial >= 0) {
      Pack<float, kCount>::at(job.scratch.partials + piece.partial * args.width + column) = sum;
      continue;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      result.values[i] = narrow<T>(sum.values[i] + widen(result.values[i]));
    target = result;
  }
}

// Adds up the pieces of the long runs. The warps of a block take turns at them.
template <class T>
__global__ __launch_bounds__(kThreads) void join_kernel(Job job) {
  __shared__ float shares[kWarps][kJoinedColumns];
  const VocabGradientArgs& args = job.args;
  const std::int64_t tiles = (args.width + kJoinedColumns - 1) / kJoinedColumns;
  const int warp = static_cast<int>(threadIdx.x) / 32;
  const int lane = static_cast<int>(threadIdx.x) % 32;
  for (std::int64_t block = blockIdx.x; block < job.scratch.counts->long_runs * tiles;
       block += gridDim.x) {
    const LongRun run = job.scratch.long_runs[block / tiles];
    const std::int64_t first = block % tiles * kJoinedColumns;
    float sums[kJoinedColumns / 32]{};
#pragma unroll 4
    for (int piece = warp; piece < run.pieces; piece += kWarps) {
      const float* partial = job.scratch.partials + (run.first_partial + piece) * args.width;
#pragma unroll
      for (int i = 0; i < kJoinedColumns / 32; ++i) {
        if (const std::int64_t column = first + 32 * i + lane; column < args.width)
          sums[i] += partial[column];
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

}  // namespace

std::int64_t CudaBackend::vocab_scratch_bytes(std::int64_t tokens, std::int64_t width) {
  const DeviceScope scope(index_);
  return Scratch(nullptr, tokens, width).bytes;
}

void CudaBackend::vocab_gradient(const VocabGradientArgs& args, Stream stream) {
  const std::int64_t tokens = args.ids.count;
  if (tokens == 0) return;
  const DeviceScope scope(index_);
  const bool packed = has_packs(args.grad_out, args.width) && has_packs(args.into, args.width);
  Job job{args, Scratch(args.scratch, tokens, args.width),
          Tiling::of(packed ? args.width / kPackSize : args.width)};
  const std::int64_t blocks = Tiling{}.blocks(tokens);
  launch(key_kernel, blocks, job, stream);
  if (job.rows() == 0 || args.width == 0) return;
  job.scratch.sort(job.scratch.for_sort, tokens, static_cast<int>(std::bit_width(job.rows())),
                   stream);
  launch(cut_kernel, blocks, job, stream);
  dispatch(args.into.scalar, [&]<class T>(T) {
    dispatch(args.grad_out.scalar, [&]<class G>(G) {
      launch(packed ? sum_kernel<G, T, kPackSize> : sum_kernel<G, T, 1>,
             std::min(job.tiling.blocks(tokens), kMostBlocks), job, stream);
    });
    const std::int64_t tiles = (args.width + kJoinedColumns - 1) / kJoinedColumns;
    launch(join_kernel<T>, std::min(tokens / (kRowsPerPiece + 1) * tiles, kMostBlocks / 4), job,
           stream);
  });
}

}  // namespace shardstep::cuda
