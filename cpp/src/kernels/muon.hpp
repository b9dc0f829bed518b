// Muon on one element, and the three passes around its matrix products:
//   momentum  updates M and measures U,
//   pack      writes U, normalised, into scratch,
//   apply     subtracts the orthogonalised scratch from the weight.
//
// Where the products can take a factor for each matrix, momentum packs U itself, at a scale that is
// guessed from the gradient. `repack` then finds the factors, and packs again what float16 could
// not hold at the guess.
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
  float root_size;  // Of its tensor's number of elements.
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

// Each of its patches is a whole matrix, whose chunks have just been packed at the guess.
struct RepackArgs {
  MuonArgs all;                // With the chunks and the partials of every wave.
  const std::int64_t* bounds;  // Each matrix's first chunk, and then the end.
  std::int64_t count;
  float* factors;  // What normalises each matrix as it then lies in scratch.
  float* squared_factors;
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

SHARDSTEP_INLINE double muon_scale(const Update& update, double squares) {
  const double norm = sqrt(squares);
  return kScratchScale / (norm < update.eps ? double{update.eps} : norm);
}

SHARDSTEP_INLINE Factor muon_normaliser(const Update& update, double squares) {
  if (squares == 0) return {};
  if (!is_finite(squares)) return {not_a_number(), 1};
  return Factor::of(muon_scale(update, squares));
}

SHARDSTEP_INLINE Factor muon_normaliser(const MuonArgs& args, const MuonChunk& chunk) {
  const Magnitude* copies = args.norms + chunk.matrix.first_norm;
  double squares = copies[0].squares;
  for (int copy = 1; copy < chunk.matrix.norms; ++copy)
    squares = copies[copy].squares > squares ? copies[copy].squares : squares;
  return muon_normaliser(chunk.update, squares);
}

// It would give the gradient a root mean square of 32. That leaves U room to be a hundred times
// smaller, and to have peaks of two thousand times that.
SHARDSTEP_INLINE float muon_guess(const MuonChunk& chunk) {
  return 32 * chunk.matrix.root_size / chunk.update.gradient_norm;
}

// Whether no element has overflowed, and all have the bits that they would have once normalised.
SHARDSTEP_INLINE bool guess_holds(const MuonChunk& chunk, const Magnitude& found) {
  const double guess = muon_guess(chunk);
  return found.squares > 0 && is_finite(found.squares) && guess * found.peak <= 65504 &&
         guess >= muon_scale(chunk.update, found.squares);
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
