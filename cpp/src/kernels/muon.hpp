// Muon on one element, and the three passes around its matrix products:
//   momentum  updates M and measures U,
//   pack      writes U, normalised, into scratch,
//   apply     subtracts the orthogonalised scratch from the weight.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/norms.hpp"
#include "kernels/tables.hpp"

namespace shardstep {

// Every matrix in scratch is stored times this. Unscaled, most of a large X X^T would be subnormal
// in float16; scaled, values up to 256 still fit.
inline constexpr float kScratchScale = 256;

// A matrix inside a tensor, or a rectangle of one. Chunks count its elements in its own row-major
// order.
struct MuonPatch {
  std::int64_t cols;
  std::int64_t origin;  // Where its first element falls in the tensor's interval.
  std::int64_t pitch;   // From row to row in the tensor.
  std::int64_t scratch_origin = 0;
  std::int64_t scratch_pitch = 0;
  std::int32_t tensor;
  float lr_scale;
  // Its matrix has a norm for each copy. All copies use the largest, so they get the same bits, and
  // none is left too large for the iteration if their gradients differ after all.
  std::int32_t first_norm;
  std::int32_t norms;

  SHARDSTEP_INLINE std::int64_t in_tensor(std::int64_t i) const {
    return origin + spread(i, cols, pitch);
  }
  SHARDSTEP_INLINE std::int64_t in_scratch(std::int64_t i) const {
    return scratch_origin + spread(i, cols, scratch_pitch);
  }
  SHARDSTEP_INLINE bool unbroken() const { return pitch == cols && scratch_pitch == cols; }
};

// The chunks' items are patches. A tensor without momentum has U = gradient.
struct MuonArgs {
  Chunks chunks;
  Tables tables;
  const MuonPatch* patches;
  Magnitude* partials;     // Written by momentum, for each chunk.
  const Magnitude* norms;  // Read by pack.
  View scratch{};          // Contiguous: float16, or on the CPU float32 too.
};

// One chunk of one matrix, with its rows of the tables.
struct MuonChunk {
  SHARDSTEP_INLINE MuonChunk(const MuonArgs& args, std::int64_t index)
      : chunk(args.chunks.list[index]),
        matrix(args.patches[chunk.item]),
        row(args.tables.tensors[matrix.tensor]),
        gradient(args.tables.gradients[matrix.tensor]),
        update(args.tables.updates[matrix.tensor]) {}

  Chunk chunk;
  MuonPatch matrix;
  TensorRow row;
  View gradient;
  Update update;
};

// Folds the gradient into the momentum. U is computed from what is stored, in every pass alike.
template <class Codec>
SHARDSTEP_INLINE void advance_momentum(const Update& update, float gradient, Noise noise,
                                       typename Codec::Stored& momentum) {
  typename Codec::Stored unused{};
  Codec::encode({update.first.mix(widen(momentum), gradient), 0, 0, 1}, noise, momentum, unused,
                unused);
}

// U, from the gradient and the momentum that already includes it.
SHARDSTEP_INLINE float muon_direction(const Update& update, float gradient, float momentum) {
  return update.nesterov ? update.first.mix(momentum, gradient) : momentum;
}

SHARDSTEP_INLINE Factor muon_normaliser(const MuonArgs& args, const MuonChunk& chunk) {
  const Update& update = chunk.update;
  const Magnitude* copies = args.norms + chunk.matrix.first_norm;
  double squares = copies[0].squares;
  for (int copy = 1; copy < chunk.matrix.norms; ++copy)
    squares = copies[copy].squares > squares ? copies[copy].squares : squares;
  const double norm = sqrt(squares);
  if (norm == 0) return {};
  if (!is_finite(norm)) return {not_a_number(), 1};
  return Factor::of(kScratchScale / (norm < update.eps ? double{update.eps} : norm));
}

SHARDSTEP_INLINE float muon_weight(const Update& update, float lr_scale, float weight,
                                   float stored) {
  const float direction = stored * (1 / kScratchScale);
  return update.decayed(weight, direction) - update.rate * lr_scale * direction;
}

// Adds `value` to the diagonal of each of `batch` contiguous n-by-n matrices in scratch.
struct DiagonalArgs {
  void* matrices;
  std::int64_t n;
  std::int64_t batch;
  float value;
};

}  // namespace shardstep
