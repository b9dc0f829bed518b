// The Muon rule, with torch.optim.Muon's formulas and defaults, and its iteration alone.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shardstep/moments.hpp"
#include "shardstep/tensor.hpp"

namespace shardstep {

// One Newton-Schulz step: with A = X X^T, X becomes a X + (b A + c A A) X.
struct Quintic {
  double a = 3.4445;
  double b = -4.7750;
  double c = 2.0315;

  bool operator==(const Quintic&) const = default;
};

// Fewer than 100 steps, which together keep every singular value below 8.
using Schedule = std::vector<Quintic>;

// The Polar Express coefficients (Amsel et al., 2025) with a safety factor of 1.05.
Schedule polar_express();

struct Muon {
  // The factor on lr: sqrt(max(1, rows/cols)), 0.2 sqrt(max(rows, cols)) or sqrt(rows/cols).
  enum class AdjustLr : std::uint8_t { kOriginal, kMatchRmsAdamW, kSpectralUnclamped };
  // How a weight of more than two axes is read: not at all, as its first axis against the rest,
  // or as one matrix for each index of the leading axes.
  enum class Matrices : std::uint8_t { kPlain, kFlatten, kBatch };
  // NorMuon's lines: the outputs, or the indices of the longer side, which for a square are those.
  enum class NeuronAxis : std::uint8_t { kOutputs, kLonger };

  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  Schedule schedule = Schedule(5);
  double eps = 1e-7;
  AdjustLr adjust_lr = AdjustLr::kOriginal;
  bool transposed = false;  // The weight is stored as (inputs, outputs).
  Matrices matrices = Matrices::kPlain;
  std::vector<std::int64_t> split{};  // Blocks along the output axis, each a matrix of its own.
  // As AdamW's, but without kPacked.
  MomentFormat moments = MomentFormat::kFloat32;
  int master_bits = 32;
  bool cautious_decay = false;  // As AdamW's.
  // NorMuon (Li et al., 2025): each line of the orthogonalised update is divided by the root of a
  // running mean of its squares, which has this decay. The update keeps its norm.
  std::optional<double> normuon_beta{};
  NeuronAxis normuon_axis = NeuronAxis::kOutputs;

  bool operator==(const Muon&) const = default;
};

// Runs the iteration on each matrix in the last two axes of `x`, on `stream`, and waits for it.
// The result is a new row-major tensor with the shape, dtype and device of `x`.
Tensor orthogonalize(const TensorView& x, const Schedule& schedule = Schedule(5), double eps = 1e-7,
                     Stream stream = {});

}  // namespace shardstep
