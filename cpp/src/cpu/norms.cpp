#include "cpu/access.hpp"
#include "cpu/cpu_backend.hpp"

namespace shardstep::cpu {
namespace {

SHARDSTEP_VECTORISED void measure_chunk(const MeasureArgs& args, std::int64_t index) {
  const Chunk& chunk = args.chunks.list[index];
  const View gradient = args.gradient_of(chunk);
  Accumulator sum;
  Block buffer;
  if (gradient.data != nullptr) {
    each_block(chunk, [&](Span span) {
      sum.add(read(gradient, span, buffer), span.count, args.unscale.value());
    });
  }
  args.partials[index] = sum.total();
}

}  // namespace

void CpuBackend::measure(const MeasureArgs& args, Stream /*stream*/) {
  each_chunk(args, measure_chunk);
}

void CpuBackend::fold(const FoldArgs& args, Stream /*stream*/) {
  for (std::int64_t item = 0; item < args.items; ++item) {
    Magnitude total{};
    for (std::int64_t i = args.bounds[item]; i < args.bounds[item + 1]; ++i)
      total.merge(args.partials[i]);
    args.totals[item] = total;
  }
}

}  // namespace shardstep::cpu
