// Summarises a block of logits, and turns it into their gradient. A row is padded to whole packs,
// which may hold anything.
#include <cub/block/block_reduce.cuh>
#include <cub/warp/warp_reduce.cuh>

#include "vocab/rows.cuh"

namespace shardstep::cuda {
namespace {

using Wide = Pack<float, kPackSize>;

constexpr int kWarps = kThreads / 32;
constexpr int kPacksPerTurn = 2;
constexpr int kTurnColumns = kPacksPerTurn * kThreads * kPackSize;

struct Merge {
  __device__ LogitSums operator()(LogitSums a, const LogitSums& b) const {
    a.merge(b);
    return a;
  }
};

// A pack as a plain product left it.
struct Plain {
  Wide raw;

  __device__ void load(const LogitBlock& block, int row, int column) {
    raw = Wide::at(block.row<const float>(row) + column);
  }
  __device__ Wide logits(const LogitBlock& block, int column) const {
    Wide result = raw;
    if (block.bias != nullptr) {
      const Wide bias = Wide::at(block.bias + column);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) result.values[i] += bias.values[i];
    }
    for (float& value : result.values) value *= block.map.scale;
    if (block.map.cap != 0) {
#pragma unroll
      for (float& value : result.values) value = block.map.capped(value);
    }
    return result;
  }
};

// A pack as a fused product left it.
struct Fused {
  Pack<Float16, kPackSize> below;
  float peak;

  __device__ void load(const LogitBlock& block, int row, int column) {
    below = Pack<Float16, kPackSize>::at(block.row<const Float16>(row) + column);
    peak = block.parts[row * block.parts_per_row() + column / LogitBlock::kPartColumns].peak;
  }
  __device__ Wide logits(const LogitBlock& /*block*/, int /*column*/) const {
    Wide result;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) result.values[i] = peak + widen(below.values[i]);
    return result;
  }
};

__device__ int column_at(int turn, int pack) {
  return turn + (pack * kThreads + static_cast<int>(threadIdx.x)) * kPackSize;
}

template <class Stored>
__device__ void load_turn(const LogitBlock& block, int turn, Stored (&stored)[kPacksPerTurn]) {
#pragma unroll
  for (int i = 0; i < kPacksPerTurn; ++i) {
    if (column_at(turn, i) < block.columns)
      stored[i].load(block, static_cast<int>(blockIdx.x), column_at(turn, i));
  }
}

// `count` and `target` are counted from the pack's beginning. Returns its largest logit.
__device__ float take_pack(const LogitBlock& block, LogitSums& sums, Wide logits, int count,
                           int target) {
  if (block.with_total || count < kPackSize || (target >= 0 && target < kPackSize)) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      sums.total += i < count ? logits.values[i] : 0;
      sums.target += i == target ? logits.values[i] : 0;
      logits.values[i] = i < count ? logits.values[i] : -INFINITY;
    }
  }
  float largest = kLowestPeak;
  for (const float logit : logits.values) largest = fmaxf(largest, logit);
  const float peak = fmaxf(sums.peak, largest);
  sums.raise_peak(peak);
  for (const float logit : logits.values) sums.exponentials += decay(logit - peak);
  if (block.with_moment) {
    for (const float logit : logits.values)
      sums.moment = fmaf(decay(logit - peak), bounded(logit - peak), sums.moment);
  }
  return largest;
}

// A warp has one part of a row, and this is its thread's pack. `largest` is the pack's.
__device__ void store_narrow(const LogitBlock& block, int column, Wide logits, float largest,
                             LogitSums* parts) {
  static_assert(32 * kPackSize == LogitBlock::kPartColumns);
  for (int lanes = 1; lanes < 32; lanes *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, lanes));
  if (column >= block.columns) return;
  if (threadIdx.x % 32 == 0) parts[column / LogitBlock::kPartColumns].peak = largest;
  for (float& logit : logits.values) logit -= largest;
  Pack<Float16, kPackSize>::at(block.row<Float16>(blockIdx.x) + column) = narrowed<Float16>(logits);
}

// A block for each row. With `kNarrows`, the row's peaks go to `parts`.
template <bool kNarrows>
__device__ void summarise_row(const LogitBlock& block, LogitSums* parts) {
  using Reduce = cub::BlockReduce<LogitSums, kThreads>;
  __shared__ Reduce::TempStorage storage;
  const int target = block.target_column(blockIdx.x);
  LogitSums sums;
  for (int turn = 0; turn < block.columns; turn += kTurnColumns) {
    Plain stored[kPacksPerTurn];
    load_turn(block, turn, stored);
    if constexpr (kNarrows) __syncthreads();  // It overwrites what other threads read.
#pragma unroll
    for (int i = 0; i < kPacksPerTurn; ++i) {
      const int column = column_at(turn, i);
      Wide logits{};
      float largest = kLowestPeak;
      if (column < block.columns) {
        logits = stored[i].logits(block, column);
        largest = take_pack(block, sums, logits, block.columns - column, target - column);
      }
      if constexpr (kNarrows) store_narrow(block, column, logits, largest, parts);
    }
  }
  sums = Reduce(storage).Reduce(sums, Merge{});
  if (threadIdx.x == 0) block.record(blockIdx.x, sums);
}

__global__ __launch_bounds__(kThreads) void summarise_rows_kernel(LogitBlock block) {
  summarise_row<false>(block, nullptr);
}

__global__ __launch_bounds__(kThreads) void narrow_kernel(NarrowArgs args) {
  const auto& [whole, first, count] = args;
  LogitBlock own = whole;
  own.first_column += first;
  own.first_id += first;
  own.columns = count;
  own.bias = whole.bias != nullptr ? whole.bias + first : nullptr;
  own.rows = whole.row<Float16>(0) + first;
  summarise_row<true>(own, whole.parts + std::int64_t{blockIdx.x} * whole.parts_per_row() +
                               first / LogitBlock::kPartColumns);
}

// A warp for each row.
__global__ __launch_bounds__(kThreads) void merge_parts_kernel(LogitBlock block) {
  using Reduce = cub::WarpReduce<LogitSums>;
  __shared__ Reduce::TempStorage storage[kWarps];
  const std::int64_t row = thread_index() / 32;
  if (row >= block.tokens) return;
  const int count = block.parts_per_row();
  LogitSums sums;
#pragma unroll 4
  for (int part = threadIdx.x % 32; part < count; part += 32)
    sums.merge(block.parts[row * count + part]);
  sums = Reduce(storage[threadIdx.x / 32]).Reduce(sums, Merge{});
  if (threadIdx.x % 32 == 0) block.record(row, sums);
}

// A block for each row.
template <class Stored, class T>
__global__ __launch_bounds__(kThreads) void differentiate_kernel(LogitBlock block) {
  const LogitSlope slope = block.slopes[blockIdx.x];
  const int target = block.target_column(blockIdx.x);
  for (int turn = 0; turn < block.columns; turn += kTurnColumns) {
    Stored stored[kPacksPerTurn];
    load_turn(block, turn, stored);
    // A narrower gradient may overwrite what other threads read.
    if (std::is_same_v<Stored, Plain> && sizeof(T) < sizeof(float)) __syncthreads();
#pragma unroll
    for (int i = 0; i < kPacksPerTurn; ++i) {
      const int column = column_at(turn, i);
      if (column >= block.columns) break;
      Wide pack = stored[i].logits(block, column);
      if (block.map.cap != 0 || (target >= column && target < column + kPackSize)) {
#pragma unroll
        for (int j = 0; j < kPackSize; ++j)
          pack.values[j] = slope.at(pack.values[j], column + j == target, block.map);
      } else {
        for (float& value : pack.values) value = slope.plain(value);
      }
      Pack<T, kPackSize>::at(block.gradient_row<T>(blockIdx.x) + column) = narrowed<T>(pack);
    }
  }
}

}  // namespace

void CudaBackend::narrow_logits(const NarrowArgs& args, Stream stream) {
  launch(narrow_kernel, args.block.tokens, args, stream);
}

void CudaBackend::summarise_block(const LogitBlock& block, Stream stream) {
  if (block.parts != nullptr) {
    launch(merge_parts_kernel, blocks_for(std::int64_t{block.tokens} * 32), block, stream);
  } else {
    launch(summarise_rows_kernel, block.tokens, block, stream);
  }
}

void CudaBackend::differentiate_block(const LogitBlock& block, Stream stream) {
  dispatch(block.scalar, [&]<class T>(T) {
    if constexpr (sizeof(T) == sizeof(Float16)) {
      if (block.parts != nullptr)
        return launch(differentiate_kernel<Fused, T>, block.tokens, block, stream);
    }
    launch(differentiate_kernel<Plain, T>, block.tokens, block, stream);
  });
}

}  // namespace shardstep::cuda
