// The lookup: each token's row is a copy of its own, zeros if another rank has it, or else NaN.
#include "vocab/rows.cuh"

namespace shardstep::cuda {
namespace {

// All tokens go through one narrow tile before the next, so that repeated rows are still cached.
constexpr int kLanes = 32;

struct Lookup {
  LookupArgs args;
  Tiling tiling;
  unsigned groups;
};

// A Unit is what a thread moves at once: 16 bytes, or one Element.
template <class Element, class Unit>
__global__ __launch_bounds__(kThreads) void lookup_kernel(Lookup job) {
  const LookupArgs& args = job.args;
  const std::int64_t token = job.tiling.row(blockIdx.x % job.groups);
  if (token >= args.ids.count) return;
  const std::int64_t id = args.ids[token];
  const unsigned tile = blockIdx.x / job.groups;
  if (job.tiling.unit(tile, 0) == 0 && !args.range.knows(id)) sound(args.alarm, id);

  // Every bit set is a NaN in each of the types.
  Unit filler;
  memset(&filler, args.range.knows(id) ? 0 : 0xFF, sizeof filler);
  const bool owned = args.range.owns(id);
  const auto* row =
      reinterpret_cast<const Unit*>(args.table.row<Element>(owned ? id - args.range.start : 0));
  Unit units[Tiling::kUnits];
#pragma unroll
  for (int i = 0; i < Tiling::kUnits; ++i) {
    const std::int64_t at = job.tiling.unit(tile, i);
    units[i] = filler;
    if (owned && at < job.tiling.units) units[i] = __ldg(row + at * args.table.step);
  }
  Unit* out = static_cast<Unit*>(args.out) + token * job.tiling.units;
#pragma unroll
  for (int i = 0; i < Tiling::kUnits; ++i) {
    const std::int64_t at = job.tiling.unit(tile, i);
    // A streaming store leaves the cache to the frequent rows.
    if (at < job.tiling.units) __stcs(out + at, units[i]);
  }
}

}  // namespace

void CudaBackend::lookup(const LookupArgs& args, Stream stream) {
  const auto run = [&]<class Element, class Unit>(Element, Unit) {
    const auto units = args.width / static_cast<std::int64_t>(sizeof(Unit) / sizeof(Element));
    const Tiling tiling(units, kLanes);
    const std::int64_t groups = tiling.groups(args.ids.count);
    launch(lookup_kernel<Element, Unit>, groups * tiling.tiles,
           Lookup{args, tiling, static_cast<unsigned>(groups)}, stream);
  };
  const auto run_as = [&](auto element) {
    const bool packed =
        has_packs(args.table, args.width) && reinterpret_cast<std::uintptr_t>(args.out) % 16 == 0;
    packed ? run(element, uint4{}) : run(element, element);
  };
  args.table.scalar == Scalar::kFloat32 ? run_as(std::uint32_t{}) : run_as(std::uint16_t{});
}

}  // namespace shardstep::cuda
