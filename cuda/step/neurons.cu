// NorMuon's passes over scratch. A block takes a band of lines, or else a whole matrix's means.
#include "step/access.cuh"
#include "step/norms.cuh"

namespace shardstep::cuda {
namespace {

constexpr int kWidth = 8;

using Octet = Pack<Float16, kWidth>;

// In a band of columns, so many threads lie side by side, and so many rows are read at once.
constexpr int kAcross = NeuronMatrix::kBandCols / kWidth;
constexpr int kDown = kThreads / kAcross;
static_assert(NeuronMatrix::kBandRows * 32 == kThreads, "a warp takes a row");

// A thread's octets of a band. They lie along one line, or across eight.
struct Walk {
  __device__ Walk(const NeuronArgs& args, const Chunk& band, const NeuronMatrix& matrix) {
    const int thread = static_cast<int>(threadIdx.x);
    const std::int64_t pitch = matrix.pitch / kWidth;
    octets = static_cast<Octet*>(args.scratch) + matrix.origin / kWidth;
    if (matrix.by_rows) {
      line = thread / 32;
      begin = (band.begin + line) * pitch + thread % 32;
      end = (band.begin + line + 1) * pitch;
      stride = 32;
    } else {
      line = thread % kAcross * kWidth;
      begin = thread / kAcross * pitch + (band.begin + line) / kWidth;
      end = matrix.length * pitch;
      stride = kDown * pitch;
    }
    if (line >= band.count) end = begin;
  }

  // Calls `body(value, lane)`, and with `kWrites` stores what it has made of the value.
  template <bool kWrites, class Body>
  __device__ void each(Body body) const {
    constexpr int kTogether = 4;
    for (std::int64_t at = begin; at < end; at += kTogether * stride) {
      uint4 words[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const std::int64_t index = at + i * stride;
        words[i] = index < end ? *reinterpret_cast<const uint4*>(octets + index) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        auto octet = cast_bits<Octet>(words[i]);
#pragma unroll
        for (int lane = 0; lane < kWidth; ++lane) body(octet.values[lane], lane);
        if (kWrites && at + i * stride < end) octets[at + i * stride] = octet;
      }
    }
  }

  Octet* octets;
  int line;  // Its first, within the band.
  std::int64_t begin;
  std::int64_t end;
  std::int64_t stride;
};

__global__ __launch_bounds__(kThreads) void measure_kernel(NeuronArgs args) {
  // Backwards, since the last product has just written the end of the scratch.
  const Chunk band = args.bands.list[gridDim.x - 1 - blockIdx.x];
  const Neurons own(args, band.item);
  if (!own.active) return;
  const Walk walk(args, band, own.matrix);
  float squares[kWidth]{};
  walk.each<false>([&](Float16 stored, int lane) {
    squares[lane] = fmaf(widen(stored), widen(stored), squares[lane]);
  });

  float total = 0;
  if (own.matrix.by_rows) {
    for (const float each : squares) total += each;
    total = warp_sum(total);
    if (threadIdx.x % 32 == 0 && walk.line < band.count)
      own.set_mean(band.begin + walk.line, total);
    return;
  }
  __shared__ float shares[kDown][NeuronMatrix::kBandCols];
#pragma unroll
  for (int lane = 0; lane < kWidth; ++lane)
    shares[threadIdx.x / kAcross][walk.line + lane] = squares[lane];
  __syncthreads();
  if (static_cast<int>(threadIdx.x) >= band.count) return;
  for (const auto& share : shares) total += share[threadIdx.x];
  own.set_mean(band.begin + threadIdx.x, total);
}

__global__ __launch_bounds__(kThreads) void balance_kernel(NeuronArgs args) {
  const Neurons own(args, args.first + blockIdx.x);
  if (!own.active) return;
  NeuronSquares sums;
#pragma unroll 4
  for (std::int64_t line = threadIdx.x; line < own.matrix.lines; line += kThreads)
    own.add_line(line, sums);
  block_sums(sums.before, sums.after);
  if (threadIdx.x == 0) own.set_gain(sums);
}

__global__ __launch_bounds__(kThreads) void scale_kernel(NeuronArgs args) {
  const Chunk band = args.bands.list[blockIdx.x];
  const Neurons own(args, band.item);
  if (!own.active) return;
  __shared__ float shared[NeuronMatrix::kBandCols];
  if (const int line = static_cast<int>(threadIdx.x); line < NeuronMatrix::kBandCols)
    shared[line] = line < band.count ? own.factor(band.begin + line) : 0;
  __syncthreads();
  const Walk walk(args, band, own.matrix);
  float factors[kWidth];
#pragma unroll
  for (int lane = 0; lane < kWidth; ++lane)
    factors[lane] = shared[walk.line + (own.matrix.by_rows ? 0 : lane)];
  walk.each<true>(
      [&](Float16& stored, int lane) { stored = narrow<Float16>(widen(stored) * factors[lane]); });
}

__global__ __launch_bounds__(kThreads) void store_kernel(NeuronArgs args) {
  const Neurons own(args, args.first + blockIdx.x);
  if (!own.active) return;
  for (std::int64_t line = threadIdx.x; line < own.matrix.lines; line += kThreads) own.store(line);
}

}  // namespace

void CudaBackend::normalise_neurons(const NeuronArgs& args, Stream stream) {
  launch(measure_kernel, args.bands.count, args, stream);
  launch(balance_kernel, args.count, args, stream);
  launch(scale_kernel, args.bands.count, args, stream);
}

void CudaBackend::store_variances(const NeuronArgs& args, Stream stream) {
  launch(store_kernel, args.count, args, stream);
}

}  // namespace shardstep::cuda
