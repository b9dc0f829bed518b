// Copies rows into a matrix of another type, for the head's operands and its gradients.
#include "vocab/rows.cuh"

namespace shardstep::cuda {
namespace {

struct Conversion {
  ConvertArgs args;
  Tiling tiling;
};

template <int kCount>
__global__ __launch_bounds__(kThreads) void convert_kernel(Conversion job) {
  const ConvertArgs& args = job.args;
  const std::int64_t row = job.tiling.row(blockIdx.x / job.tiling.tiles);
  if (row >= args.rows) return;
  const auto unit = [&](int i) { return job.tiling.unit(blockIdx.x % job.tiling.tiles, i); };
  Pack<float, kCount> packs[Tiling::kUnits];
  const std::int64_t source = args.source(row);
  const float filler = source < 0 ? 0 : 1;
  dispatch(args.from.scalar, [&]<class T>(T) {
    const T* from = args.from.row<const T>(source < 0 ? 0 : source);
#pragma unroll
    for (int i = 0; i < Tiling::kUnits; ++i) {
      const bool present = args.from.data != nullptr && source >= 0 && unit(i) < job.tiling.units;
      const auto pack = present ? Pack<T, kCount>::at(from + unit(i) * kCount * args.from.step)
                                : Pack<T, kCount>{};
#pragma unroll
      for (int j = 0; j < kCount; ++j)
        packs[i].values[j] = present ? widen(pack.values[j]) : filler;
    }
  });
  const ConvertArgs::Scale scale = args.scale();
  dispatch(args.scalar, [&]<class T>(T) {
    T* to = static_cast<T*>(args.to) + row * args.pitch;
#pragma unroll
    for (int i = 0; i < Tiling::kUnits; ++i) {
      for (float& value : packs[i].values) value = scale.times(value);
      if (unit(i) < job.tiling.units)
        Pack<T, kCount>::at(to + unit(i) * kCount) = narrowed<T>(packs[i]);
    }
  });
}

}  // namespace

// Products here take the input's own type, so `through` is never narrower than `scalar`.
void CudaBackend::convert(const ConvertArgs& args, Stream stream) {
  const bool packed = has_packs(args.from, args.width) && args.pitch % kPackSize == 0 &&
                      reinterpret_cast<std::uintptr_t>(args.to) % 16 == 0;
  const Tiling tiling(packed ? args.width / kPackSize : args.width, kThreads);
  launch(packed ? convert_kernel<kPackSize> : convert_kernel<1>,
         tiling.groups(args.rows) * tiling.tiles, Conversion{args, tiling}, stream);
}

}  // namespace shardstep::cuda
