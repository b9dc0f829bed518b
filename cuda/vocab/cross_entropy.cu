// The cross entropy reads the logits once, and its gradient reads them again and writes its own.
#include <cub/block/block_reduce.cuh>

#include "vocab/rows.cuh"

namespace shardstep::cuda {
namespace {

constexpr int kPacksPerTurn = 4;
// Of the gradient. A block waits for its target and slope before its first turn.
constexpr int kTurnsPerBlock = 4;
template <class T>
constexpr int kBlocksPerSm = sizeof(T) == 2 ? 5 : 4;

// A token's logits: a few loose ones, whole packs, and a few more. The packs are those that a
// contiguous tensor has aligned, at any width, so that addresses never change the order of a sum.
template <class T>
class Logits {
 public:
  __device__ Logits(const CrossEntropyArgs& args, std::int64_t token)
      : row_(args.logits.row<const T>(token)),
        step_(args.logits.step),
        width_(static_cast<int>(args.width())),
        head_(min(static_cast<int>(-(token * args.width()) & (kPackSize - 1)), width_)) {}

  __device__ int packs() const { return (width_ - head_) / kPackSize; }
  __device__ int column_of(int pack) const { return head_ + pack * kPackSize; }
  __device__ bool aligned() const {
    return step_ == 1 && reinterpret_cast<std::uintptr_t>(row_ + head_) % 16 == 0;
  }
  // The column of the i-th loose logit, or a negative number.
  __device__ int loose(int i) const {
    if (i >= width_ - packs() * kPackSize) return -1;
    return i < head_ ? i : i + packs() * kPackSize;
  }

  __device__ float operator[](std::int64_t column) const { return widen(row_[column * step_]); }

  template <bool kAligned>
  __device__ Pack<T, kPackSize> load(int pack) const {
    Pack<T, kPackSize> result;
    if constexpr (kAligned) {
      result = Pack<T, kPackSize>::at(row_ + column_of(pack));
    } else {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) result.values[i] = row_[(column_of(pack) + i) * step_];
    }
    return result;
  }

 private:
  const T* row_;
  std::int64_t step_;
  int width_;
  int head_;
};

// Two at a time, so that the packs need not be widened twice or held wide.
template <class T, int kPacks>
__device__ float peak_of(const Pack<T, kPackSize> (&packs)[kPacks]) {
  if constexpr (std::is_same_v<T, float>) {
    float peak = packs[0].values[0];
#pragma unroll
    for (int i = 1; i < kPacks * kPackSize; ++i)
      peak = fmaxf(peak, packs[i / kPackSize].values[i % kPackSize]);
    return peak;
  } else {
    using Pair = std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat162, __half2>;
    const auto pair = [&](int i) {
      Pair both;
      memcpy(static_cast<void*>(&both), &packs[i / kPackSize].values[i % kPackSize], sizeof both);
      return both;
    };
    Pair peak = pair(0);
#pragma unroll
    for (int i = 2; i < kPacks * kPackSize; i += 2) peak = __hmax2(peak, pair(i));
    return fmaxf(__low2float(peak), __high2float(peak));
  }
}

template <bool kAligned, int kPacks, class T>
__device__ void take_packs(LogitSums& summary, const Logits<T>& logits, int first) {
  Pack<T, kPackSize> packs[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) packs[i] = logits.template load<kAligned>(first + i * kThreads);
  const float peak = fmaxf(summary.peak, peak_of(packs));
  float exponentials = 0;
  float total = 0;
#pragma unroll
  for (int i = 0; i < kPacks * kPackSize; ++i) {
    const float logit = widen(packs[i / kPackSize].values[i % kPackSize]);
    exponentials += decay(logit - peak);
    total += logit;
  }
  summary.exponentials = summary.exponentials * decay(summary.peak - peak) + exponentials;
  summary.total += total;
  summary.peak = peak;
}

template <bool kAligned, class T>
__device__ void take_share(LogitSums& summary, const Logits<T>& logits) {
  auto pack = static_cast<int>(threadIdx.x);
  for (; pack + (kPacksPerTurn - 1) * kThreads < logits.packs(); pack += kPacksPerTurn * kThreads)
    take_packs<kAligned, kPacksPerTurn>(summary, logits, pack);
  for (; pack < logits.packs(); pack += kThreads) take_packs<kAligned, 1>(summary, logits, pack);
}

template <class T>
__global__ __launch_bounds__(kThreads,
                             kBlocksPerSm<T>) void summarise_kernel(CrossEntropyArgs args) {
  using Reduce = cub::BlockReduce<LogitSums, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  const std::int64_t token = blockIdx.x;
  const std::int64_t id = args.target[token];
  LogitSums summary;
  if (id != args.ignore_index) {
    const Logits<T> logits(args, token);
    if (const int column = logits.loose(static_cast<int>(threadIdx.x)); column >= 0) {
      summary.peak = fmaxf(summary.peak, logits[column]);
      summary.exponentials = decay(logits[column] - summary.peak);
      summary.total = logits[column];
    }
    if (threadIdx.x == 0 && args.range.owns(id)) summary.target = logits[id - args.range.start];
    if (threadIdx.x == 0 && !args.range.knows(id)) sound(args.alarm, id);
    logits.aligned() ? take_share<true>(summary, logits) : take_share<false>(summary, logits);
    summary = Reduce(storage).Reduce(summary, [](LogitSums a, const LogitSums& b) {
      a.merge(b);
      return a;
    });
  }
  if (threadIdx.x == 0) args.own[token] = summary;
}

__global__ __launch_bounds__(kThreads) void token_kernel(CrossEntropyArgs args) {
  const std::int64_t token = thread_index();
  if (token < args.target.count) conclude_token(args, token);
}

__global__ __launch_bounds__(kThreads) void loss_kernel(CrossEntropyArgs args) {
  using Reduce = cub::BlockReduce<double, kThreads>;
  __shared__ Reduce::TempStorage storage[2];
  double sum = 0;
  double count = 0;
  if (args.reduced != nullptr) {
#pragma unroll 8
    for (std::int64_t token = threadIdx.x; token < args.target.count; token += kThreads) {
      sum += args.losses[token];
      count += args.counts(token) ? 1 : 0;
    }
  }
  sum = Reduce(storage[0]).Sum(sum);
  count = Reduce(storage[1]).Sum(count);
  if (threadIdx.x == 0) conclude_loss(args, sum, count);
}

struct Gradient {
  LogitGradientArgs args;
  unsigned tiles;  // Blocks for each token.
};

// A token's slope, which has no tilt and no cap here.
struct RowSlope {
  LogitSlope slope;
  int column;  // The target's.

  __device__ float at(float logit, bool is_target) const {
    return fmaf(decay(logit - slope.peak), slope.scale, -slope.everywhere) -
           (is_target ? slope.at_target : 0);
  }
};

template <bool kAligned, class T>
__device__ void differentiate_packs(const Logits<T>& logits, const RowSlope& slope, bool counts,
                                    int first, T* out) {
  Pack<T, kPackSize> packs[kPacksPerTurn]{};
#pragma unroll
  for (int i = 0; i < kPacksPerTurn; ++i) {
    if (counts && first + i * kThreads < logits.packs())
      packs[i] = logits.template load<kAligned>(first + i * kThreads);
  }
#pragma unroll
  for (int i = 0; i < kPacksPerTurn; ++i) {
    if (first + i * kThreads >= logits.packs()) break;
    const int column = logits.column_of(first + i * kThreads);
    const int target = slope.column - column;
    Pack<float, kPackSize> wide;
#pragma unroll
    for (int j = 0; j < kPackSize; ++j)
      wide.values[j] = slope.at(widen(packs[i].values[j]), j == target);
    Pack<T, kPackSize>::at(out + column) = narrowed<T>(wide);
  }
}

template <class T>
__global__ __launch_bounds__(kThreads, kBlocksPerSm<T>) void gradient_kernel(Gradient job) {
  const CrossEntropyArgs& loss = job.args.loss;
  const std::int64_t token = blockIdx.x / job.tiles;
  const auto first = static_cast<int>(
      blockIdx.x % job.tiles * kTurnsPerBlock * kPacksPerTurn * kThreads + threadIdx.x);
  const Logits<T> logits(loss, token);
  // A token that is ignored is not read, and a slope of zero on logits of zero writes its zeros.
  const bool counts = loss.counts(token);
  const RowSlope slope{job.args.slope(token), static_cast<int>(job.args.column(token))};
  T* out = static_cast<T*>(job.args.gradient) + token * loss.width();
#pragma unroll 1
  for (int turn = 0; turn < kTurnsPerBlock; ++turn) {
    const int at = first + turn * kPacksPerTurn * kThreads;
    logits.aligned() ? differentiate_packs<true>(logits, slope, counts, at, out)
                     : differentiate_packs<false>(logits, slope, counts, at, out);
  }
  if (const int column = logits.loose(first); column >= 0)
    out[column] = narrow<T>(slope.at(counts ? logits[column] : 0, column == slope.column));
}

}  // namespace

void CudaBackend::summarise_logits(const CrossEntropyArgs& args, Stream stream) {
  dispatch(args.logits.scalar,
           [&]<class T>(T) { launch(summarise_kernel<T>, args.target.count, args, stream); });
}

void CudaBackend::cross_entropy(const CrossEntropyArgs& args, Stream stream) {
  launch(token_kernel, blocks_for(args.target.count), args, stream);
  launch(loss_kernel, 1, args, stream);
}

void CudaBackend::logit_gradient(const LogitGradientArgs& args, Stream stream) {
  constexpr int kTile = kTurnsPerBlock * kThreads * kPacksPerTurn * kPackSize;
  const std::int64_t tiles = (args.loss.width() + kTile - 1) / kTile;
  dispatch(args.loss.logits.scalar, [&]<class T>(T) {
    launch(gradient_kernel<T>, tiles * args.loss.target.count,
           Gradient{args, static_cast<unsigned>(tiles)}, stream);
  });
}

}  // namespace shardstep::cuda
