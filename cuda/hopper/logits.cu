// The head's first product: the kernel and its launcher. Its shapes change from call to call, so a
// cluster counts out its own tiles and reads no table.
#include <map>
#include <mutex>

#include "hopper/launch.hpp"
#include "hopper/logit_strip.cuh"
#include "hopper/logits.hpp"
#include "hopper/main_loop.cuh"
#include "runtime/cuda_backend.hpp"

namespace shardstep::cuda::hopper {

// It has linkage, or nvcc would warn in a build for another card that its methods are unused.
struct LogitJob {
  CUtensorMap a;
  CUtensorMap b;
  CUtensorMap d;  // If the block has rows.
  LogitBlock block;
  int steps;
  static constexpr bool overlaps = false;

  __device__ Layout layout(int /*row*/, int /*col*/, int /*step*/) const { return {}; }
  __device__ void prefetch_maps() const {
    prefetch_map(a);
    prefetch_map(b);
  }
  __device__ bool reuses_b(const Tile& /*tile*/) const { return false; }
};

template <class Body>
__device__ __forceinline__ void each_tile(const LogitJob& job, Body body) {
  const unsigned rows = (job.block.tokens + kTile - 1) / kTile;
  const unsigned cols = job.block.parts_per_row();
  for (unsigned index = blockIdx.x / kClusterBlocks; index < rows * cols;
       index += gridDim.x / kClusterBlocks) {
    const unsigned band = index / (kBandRows * cols) * kBandRows;
    const unsigned height = min(unsigned{kBandRows}, rows - band);
    const unsigned within = index - band * cols;
    body(Tile{0, static_cast<std::int16_t>(band + within % height),
              static_cast<std::int16_t>(within / height)});
  }
}

namespace {

template <class T, bool kGradient>
__device__ __forceinline__ void consume(const LogitJob& job, Shared shared, int consumer) {
  MainLoop<T> loop(shared);
  HeldStrip held{shared, consumer};
  each_tile(job, [&](const Tile& tile) {
    const Corner corner{tile.col * kTile, tile.row * kTile + strip_of(consumer) * kBox, 0};
#pragma unroll
    for (int step = 0; step < kTileBoxes; ++step) {
      loop.template step<kTileBoxes>(step, consumer, {});
      held.store(step, job.d, 0);
    }
    const LogitStrip strip(job.block, corner, kGradient);
#pragma unroll 1
    for (int step = kTileBoxes; step < job.steps; ++step)
      loop.template step<kTileBoxes>(step, consumer, {});
    StripSums& sums = loop.sums();
    strip.make_logits(sums);
    if constexpr (kGradient) {
      strip.differentiate<T>(sums, held);
    } else {
      strip.summarise(sums, held);
    }
    held.strip = {corner, job.block.rows != nullptr ? kTileBoxes : 0};
  });
  held.finish(job.d, 0);
}

template <class T, bool kGradient>
__global__ __launch_bounds__(kBlockThreads,
                             1) void logit_kernel(const __grid_constant__ LogitJob job) {
#if SHARDSTEP_HOPPER
  run_roles(job,
            [&](Shared shared, int consumer) { consume<T, kGradient>(job, shared, consumer); });
#endif
}

const Launcher& launcher_for(int device, const LogitBlock& block) {
  const auto pick = [&]<class T>(T) {
    return block.slopes != nullptr ? logit_kernel<T, true> : logit_kernel<T, false>;
  };
  const auto* kernel = reinterpret_cast<const void*>(
      block.scalar == Scalar::kBFloat16 ? pick(BFloat16{}) : pick(Float16{}));
  static std::mutex mutex;
  static auto* const known = new std::map<std::pair<int, const void*>, Launcher>;
  const std::scoped_lock lock(mutex);
  return known->try_emplace({device, kernel}, kernel).first->second;
}

}  // namespace

void fused_logits(int device, const FusedLogits& args, Stream stream) {
  const DeviceScope scope(device);
  const auto& [input, weight, width, block] = args;
  const std::int64_t pitch = block.row_bytes / 2;
  LogitJob job{.a = map_of(input.data, block.tokens, width, input.pitch, 1),
               .b = map_of(weight.data, block.columns, width, weight.pitch, 1),
               .d = block.rows != nullptr ? map_of(block.rows, block.tokens, pitch, pitch, 1)
                                          : CUtensorMap{},
               .block = block,
               // Steps past the width add zeros.
               .steps = std::max(static_cast<int>((width + kBox - 1) / kBox), kTileBoxes)};
  launcher_for(device, block).launch(&job, stream);
}

}  // namespace shardstep::cuda::hopper
