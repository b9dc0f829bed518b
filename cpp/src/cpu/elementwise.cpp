#include "cpu/changes.hpp"
#include "cpu/cpu_backend.hpp"
#include "rules/registry.hpp"

namespace shardstep::cpu {
namespace {

// What a block of elements is stepped with.
struct Inputs {
  const TensorRow* row;
  Span span;
  const float* gradient;
  const Noise* noise;
};

// The number of arrays is a constant here, so that the loop vectorises.
template <class Traits, class Codec, int kArrays>
void update_block(const Update update, const Inputs& inputs, float* __restrict weight) {
  using Stored = typename Codec::Stored;
  const auto array = [&](int which) {
    return which < kArrays ? static_cast<Stored*>(inputs.row->moments[which]) + inputs.span.begin
                           : nullptr;
  };
  Stored* __restrict first = array(0);
  Stored* __restrict second = array(1);
  Stored* __restrict third = array(2);
  const float* __restrict gradient = inputs.gradient;
  const Noise* __restrict noise = inputs.noise;
  for (int i = 0, count = inputs.span.count; i < count; ++i) {
    Stored a{};
    Stored b{};
    Stored c{};
    if constexpr (kArrays > 0) a = first[i];
    if constexpr (kArrays > 1) b = second[i];
    if constexpr (kArrays > 2) c = third[i];
    Moments moments = Codec::decode(a, b, c, kArrays);
    weight[i] = Traits::template apply<typename Codec::Math>(update, update.gradient(gradient[i]),
                                                             weight[i], moments);
    Codec::encode(moments, {Codec::kStochastic ? noise[i].state : 0}, a, b, c);
    if constexpr (kArrays > 0) first[i] = a;
    if constexpr (kArrays > 1) second[i] = b;
    if constexpr (kArrays > 2) third[i] = c;
  }
}

SHARDSTEP_VECTORISED void update_chunk(const ElementwiseArgs& args, std::int64_t index) {
  const Chunk& chunk = args.chunks.list[index];
  const Update& update = args.tables.updates[chunk.item];
  if (!update.active) return;
  const TensorRow row = args.tables.tensors[chunk.item];
  Block buffer;
  NoiseBlock noise;
  ChangeSums sums(args.tables, chunk.item);
  each_block(chunk, [&](Span span) {
    const Inputs inputs{&row, span, read(args.tables.gradients[chunk.item], span, buffer),
                        noise.data()};
    draw(row, update.noise_key, span, noise);
    sums.before(span);
    update_weights(row, span, noise.data(), [&](float* weight) {
      with_elementwise(args.rule, [&]<class Traits>(Traits) {
        dispatch_arrays<Traits>(args.format,
                                [&]<class Codec, int kArrays>(Codec, Constant<kArrays>) {
                                  update_block<Traits, Codec, kArrays>(update, inputs, weight);
                                });
      });
    });
    sums.after(span);
  });
  sums.submit();
}

}  // namespace

void CpuBackend::elementwise(const ElementwiseArgs& args, Stream /*stream*/) {
  each_chunk(args, update_chunk);
}

}  // namespace shardstep::cpu
