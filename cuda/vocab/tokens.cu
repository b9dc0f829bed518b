// The kernels that take a few numbers for each token. One block makes each sum, in a fixed order.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "vocab/rows.cuh"

namespace shardstep::cuda {
namespace {

// Folds `value(i)` for each i below `count`, from zero. Only the first thread gets the result.
template <class T, class Value, class Fold>
__device__ T fold_tokens(std::int64_t count, Value value, Fold fold) {
  using Reduce = cub::BlockReduce<T, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  T result{};
#pragma unroll 8
  for (std::int64_t i = threadIdx.x; i < count; i += kThreads) result = fold(result, value(i));
  return Reduce(storage).Reduce(result, fold);
}

template <class T, class Value>
__device__ T sum_tokens(std::int64_t count, Value value) {
  return fold_tokens<T>(count, value, [](T a, T b) { return a + b; });
}

__global__ __launch_bounds__(kThreads) void fingerprint_kernel(FingerprintArgs args) {
  const auto sum =
      sum_tokens<std::uint64_t>(args.ids.count, [&](std::int64_t i) { return args.share(i); });
  if (threadIdx.x == 0) args.conclude(sum);
}

__global__ __launch_bounds__(kThreads) void select_kernel(SelectArgs args) {
  constexpr int kEach = 8;
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ Scan::TempStorage storage;
  const std::int64_t count = args.target.count;
  int labelled = 0;
  for (std::int64_t turn = 0; turn < count; turn += kThreads * kEach) {
    const std::int64_t first = turn + threadIdx.x * kEach;
    std::int64_t ids[kEach];
    int own = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      ids[i] = first + i < count ? args.target[first + i] : args.ignore_index;
      own += ids[i] != args.ignore_index ? 1 : 0;
    }
    int before = 0;
    int in_turn = 0;
    Scan(storage).ExclusiveSum(own, before, in_turn);
    __syncthreads();  // The next turn uses the storage again.
    before += labelled;
    labelled += in_turn;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (first + i < count) args.place(first + i, ids[i], before);
      if (ids[i] == args.ignore_index) continue;
      ++before;
      if (!args.tokens.range.knows(ids[i])) sound(args.alarm, ids[i]);
    }
  }
  if (threadIdx.x == 0) args.conclude(labelled);
}

__global__ __launch_bounds__(kThreads) void conclude_kernel(ConcludeArgs args) {
  if (thread_index() < args.count) args.conclude(thread_index());
}

__global__ __launch_bounds__(kThreads) void reduce_loss_kernel(ReduceLossArgs args) {
  const auto sum = sum_tokens<double>(
      args.rows, [&](std::int64_t row) { return args.tokens.softmax[row].loss; });
  if (threadIdx.x == 0) *args.loss = static_cast<float>(sum / args.tokens.totals->divisor);
}

__global__ __launch_bounds__(kThreads) void largest_kernel(SlopeArgs args) {
  const auto largest = fold_tokens<float>(
      args.count, [&](std::int64_t index) { return args.magnitude(args.first + index); },
      [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x == 0) args.conclude_largest(largest);
}

__global__ __launch_bounds__(kThreads) void slope_kernel(SlopeArgs args) {
  if (thread_index() < args.count) args.find(thread_index());
}

}  // namespace

void CudaBackend::fingerprint(const FingerprintArgs& args, Stream stream) {
  launch(fingerprint_kernel, 1, args, stream);
}

void CudaBackend::select_tokens(const SelectArgs& args, Stream stream) {
  launch(select_kernel, 1, args, stream);
}

void CudaBackend::conclude_tokens(const ConcludeArgs& args, Stream stream) {
  launch(conclude_kernel, blocks_for(args.count), args, stream);
}

void CudaBackend::reduce_loss(const ReduceLossArgs& args, Stream stream) {
  launch(reduce_loss_kernel, 1, args, stream);
}

void CudaBackend::find_slopes(const SlopeArgs& args, Stream stream) {
  if (args.largest != nullptr) launch(largest_kernel, 1, args, stream);
  launch(slope_kernel, blocks_for(args.count), args, stream);
}

}  // namespace shardstep::cuda
