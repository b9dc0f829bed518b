// Copies the lower triangle of symmetric matrices to the upper one. A block takes a tile.
#include "runtime/cuda_backend.hpp"
#include "runtime/pack.cuh"

namespace shardstep::cuda {
namespace {

constexpr int kTile = MirrorArgs::kTile;
constexpr int kWidth = 8;  // Elements in one access.
constexpr int kAcross = kTile / kWidth;

using Octet = Pack<std::uint16_t, kWidth>;

__global__ __launch_bounds__(kThreads) void mirror_kernel(MirrorArgs args) {
  const auto tiles = static_cast<unsigned>((args.n + kTile - 1) / kTile);
  const std::int64_t left = std::int64_t{blockIdx.x % tiles} * kTile;
  const std::int64_t top = std::int64_t{blockIdx.x / tiles % tiles} * kTile;
  const auto height = static_cast<unsigned>(args.height);
  if (static_cast<unsigned>(left) / height >= static_cast<unsigned>(top) / height) return;
  auto* matrix =
      static_cast<std::uint16_t*>(args.matrices) + blockIdx.x / tiles / tiles * args.n * args.n;

  __shared__ std::uint32_t words[kTile][kTile / 2 + 1];
  const int across = static_cast<int>(threadIdx.x) % kAcross * kWidth;
#pragma unroll
  for (int turn = 0; turn < kTile; turn += kThreads / kAcross) {
    const int row = turn + static_cast<int>(threadIdx.x) / kAcross;
    if (top + row >= args.n) continue;
    const auto four =
        *reinterpret_cast<const uint4*>(matrix + (top + row) * args.n + left + across);
    std::uint32_t* to = words[row] + across / 2;
    to[0] = four.x;
    to[1] = four.y;
    to[2] = four.z;
    to[3] = four.w;
  }
  __syncthreads();
  if (top + across >= args.n) return;
#pragma unroll
  for (int turn = 0; turn < kTile; turn += kThreads / kAcross) {
    const int col = turn + static_cast<int>(threadIdx.x) / kAcross;
    Octet octet;
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      octet.values[i] = static_cast<std::uint16_t>(words[across + i][col / 2] >> (col % 2 * 16));
    Octet::at(matrix + (left + col) * args.n + top + across) = octet;
  }
}

}  // namespace

void CudaBackend::mirror(const MirrorArgs& args, Stream stream) {
  const std::int64_t tiles = (args.n + kTile - 1) / kTile;
  launch(mirror_kernel, args.batch * tiles * tiles, args, stream);
}

}  // namespace shardstep::cuda
