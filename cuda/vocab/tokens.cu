// The kernels that take a few numbers for each token. One block makes each sum, in a fixed order.
#include <cub/block/block_reduce.cuh>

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

__global__ __launch_bounds__(kThreads) void count_targets_kernel(CountTargetsArgs args) {
  const HeadTokens& tokens = args.tokens;
  const int count = sum_tokens<int>(tokens.target.count, [&](std::int64_t token) {
    const std::int64_t id = tokens.target[token];
    if (id != tokens.ignore_index && !tokens.range.knows(id)) sound(args.alarm, id);
    return id != tokens.ignore_index ? 1 : 0;
  });
  if (threadIdx.x == 0) *tokens.divisor = tokens.mean ? static_cast<float>(count) : 1;
}

__global__ __launch_bounds__(kThreads) void conclude_kernel(ConcludeArgs args) {
  if (thread_index() < args.count) args.conclude(thread_index());
}

__global__ __launch_bounds__(kThreads) void reduce_loss_kernel(ReduceLossArgs args) {
  const auto sum = sum_tokens<double>(args.tokens.target.count, [&](std::int64_t token) {
    return args.tokens.softmax[token].loss;
  });
  if (threadIdx.x == 0) *args.loss = static_cast<float>(sum / *args.tokens.divisor);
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

void CudaBackend::count_targets(const CountTargetsArgs& args, Stream stream) {
  launch(count_targets_kernel, 1, args, stream);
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
