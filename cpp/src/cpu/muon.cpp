#include "cpu/changes.hpp"
#include "cpu/cpu_backend.hpp"

namespace shardstep::cpu {
namespace {

struct Portion : MuonChunk {
  // Calls `body` with each span that is unbroken in the tensor and in scratch, and its place there.
  template <class Body>
  void each_run(Body body) const {
    const std::int64_t end = chunk.begin + chunk.count;
    for (std::int64_t i = chunk.begin; i < end;) {
      const std::int64_t unbroken = matrix.unbroken() ? kBlockSize : matrix.cols - i % matrix.cols;
      const auto count = static_cast<int>(std::min({unbroken, end - i, std::int64_t{kBlockSize}}));
      body(Span{matrix.in_tensor(i), count}, matrix.in_scratch(i));
      i += count;
    }
  }

  // Writes U, after folding the gradient into the momentum if `kAdvance`.
  template <bool kAdvance>
  void direction(Span span, float* __restrict out) const {
    Block buffer;
    const float* raw = read(gradient, span, buffer);
    if (row.moments[0] == nullptr) {
      std::copy_n(raw, span.count, out);
      return;
    }
    NoiseBlock noise;
    dispatch_moments<false>(row.format.moments, [&]<class Codec>(Codec) {
      if constexpr (kAdvance && Codec::kStochastic) draw(row, update.noise_key, span, noise);
      auto* __restrict momentum = static_cast<typename Codec::Stored*>(row.moments[0]) + span.begin;
      for (int i = 0; i < span.count; ++i) {
        const float value = update.gradient(raw[i]);
        if constexpr (kAdvance) advance_momentum<Codec>(update, value, noise[i], momentum[i]);
        out[i] = muon_direction(update, value, widen(momentum[i]));
      }
    });
  }
};

SHARDSTEP_VECTORISED void momentum_chunk(const MuonArgs& args, std::int64_t index) {
  const Portion portion{{args, index}};
  Accumulator sum;
  Block direction;
  if (portion.update.active) {
    portion.each_run([&](Span span, std::int64_t /*in_scratch*/) {
      portion.direction<true>(span, direction.data());
      sum.add(direction.data(), span.count, 1);
    });
  }
  args.partials[index] = sum.total();
}

SHARDSTEP_VECTORISED void pack_chunk(const MuonArgs& args, std::int64_t index) {
  const Portion portion{{args, index}};
  const Factor normaliser = muon_normaliser(args, portion);
  portion.each_run([&](Span span, std::int64_t in_scratch) {
    Block out{};
    if (portion.update.active) portion.direction<false>(span, out.data());
    for (int i = 0; i < span.count; ++i) out[i] = normaliser.times(out[i]);
    write(args.scratch, {in_scratch, span.count}, out.data());
  });
}

SHARDSTEP_VECTORISED void apply_chunk(const MuonArgs& args, std::int64_t index) {
  const Portion portion{{args, index}};
  if (!portion.update.active) return;
  ChangeSums sums(args.tables, portion.matrix.tensor);
  portion.each_run([&](Span span, std::int64_t in_scratch) {
    Block buffer;
    const float* stored = read(args.scratch, {in_scratch, span.count}, buffer);
    NoiseBlock noise;
    if (portion.row.format.master_bits < 32)
      draw(portion.row, portion.update.noise_key, span, noise);
    sums.before(span);
    update_weights(portion.row, span, noise.data(), [&](float* __restrict weight) {
      for (int i = 0; i < span.count; ++i) {
        weight[i] = muon_weight(portion.update, portion.matrix.lr_scale, weight[i], stored[i]);
      }
    });
    sums.after(span);
  });
  sums.submit();
}

}  // namespace

void CpuBackend::muon_momentum(const MuonArgs& args, Stream /*stream*/) {
  each_chunk(args, momentum_chunk);
}

void CpuBackend::muon_pack(const MuonArgs& args, Stream /*stream*/) {
  each_chunk(args, pack_chunk);
}

void CpuBackend::muon_apply(const MuonArgs& args, Stream /*stream*/) {
  each_chunk(args, apply_chunk);
}

void CpuBackend::add_diagonal(const DiagonalArgs& args, Stream /*stream*/) {
  auto* matrices = static_cast<float*>(args.matrices);
  for (std::int64_t row = 0; row < args.batch * args.n; ++row) {
    matrices[row * args.n + row % args.n] += args.value;
  }
}

}  // namespace shardstep::cpu
