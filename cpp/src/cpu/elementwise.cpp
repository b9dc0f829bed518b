#include "cpu/access.hpp"
#include "cpu/cpu_backend.hpp"
#include "rules/registry.hpp"

namespace shardstep::cpu {
namespace {

// The number of moments is a constant here, so that the loop vectorises.
template <class Traits, int kKept>
void update_block(const Update update, const TensorRow& row, Span span,
                  const float* __restrict gradient, float* __restrict weight) {
  float* __restrict first = kKept > 0 ? row.moments[0] + span.begin : nullptr;
  float* __restrict second = kKept > 1 ? row.moments[1] + span.begin : nullptr;
  float* __restrict third = kKept > 2 ? row.moments[2] + span.begin : nullptr;
  for (int i = 0; i < span.count; ++i) {
    Moments moments{kKept > 0 ? first[i] : 0, kKept > 1 ? second[i] : 0, kKept > 2 ? third[i] : 0,
                    kKept};
    weight[i] = Traits::apply(update, update.gradient(gradient[i]), weight[i], moments);
    if constexpr (kKept > 0) first[i] = moments.first;
    if constexpr (kKept > 1) second[i] = moments.second;
    if constexpr (kKept > 2) third[i] = moments.third;
  }
}

template <class Traits, int kKept = kFewestMomentsOf<Traits>>
void update_span(const Update& update, const TensorRow& row, Span span, const float* gradient,
                 float* weight) {
  if constexpr (kKept < kMostMomentsOf<Traits>) {
    if (row.moments_kept() > kKept)
      return update_span<Traits, kKept + 1>(update, row, span, gradient, weight);
  }
  update_block<Traits, kKept>(update, row, span, gradient, weight);
}

SHARDSTEP_VECTORISED void update_chunk(const ElementwiseArgs& args, std::int64_t index) {
  const Chunk& chunk = args.chunks.list[index];
  const Update& update = args.tables.updates[chunk.item];
  if (!update.active) return;
  const TensorRow& row = args.tables.tensors[chunk.item];
  Block buffer;
  each_block(chunk, [&](Span span) {
    const float* gradient = read(args.tables.gradients[chunk.item], span, buffer);
    update_weights(row, span, [&](float* weight) {
      with_elementwise(args.rule, [&]<class Traits>(Traits) {
        update_span<Traits>(update, row, span, gradient, weight);
      });
    });
  });
}

}  // namespace

void CpuBackend::elementwise(const ElementwiseArgs& args, Stream /*stream*/) {
  each_chunk(args, update_chunk);
}

}  // namespace shardstep::cpu
