// NorMuon on an orthogonalised matrix O in scratch, whose lines are its rows or its columns:
//   measure  finds the mean square of each line,
//   balance  finds the gain that gives the result the norm of O,
//   scale    multiplies each line by that gain over the root of its new variance.
// The new variances are stored afterwards, once every rank has the means.
#pragma once

#include "kernels/muon.hpp"

namespace shardstep {

struct NeuronMatrix {
  // A band of lines is the unit of work.
  static constexpr int kBandRows = 8;
  static constexpr int kBandCols = 64;

  std::int64_t origin = 0;  // In scratch, where rows are padded with zeros to multiples of 8.
  std::int64_t pitch = 0;
  std::int64_t lines;
  std::int64_t length;      // Of a line.
  std::int64_t first_line;  // In the tensor's state.
  std::int64_t first_mean;
  Average average;
  std::int32_t tensor;
  bool by_rows;
};

// The bands' items are matrices, of which those from `first` on are meant.
struct NeuronArgs {
  Chunks bands;
  Tables tables;
  const NeuronMatrix* matrices;
  std::int64_t first;
  std::int64_t count;
  float* means;
  float* gains;  // For each matrix.
  void* scratch;
};

// The squared norms of O, and of O over the roots of its variances, but for a common factor.
struct NeuronSquares {
  double before = 0;
  double after = 0;

  SHARDSTEP_INLINE float gain() const {
    return after > 0 ? static_cast<float>(sqrt(before / after)) : 0.0F;
  }
};

// One matrix, with its rows of the tables.
class Neurons {
 public:
  SHARDSTEP_INLINE Neurons(const NeuronArgs& args, std::int64_t index)
      : matrix(args.matrices[index]),
        active(args.tables.updates[matrix.tensor].active),
        variances_(args.tables.tensors[matrix.tensor].lines + matrix.first_line),
        means_(args.means + matrix.first_mean),
        gain_(args.gains + index) {}

  // `squares` is summed over the line as scratch holds it.
  SHARDSTEP_INLINE void set_mean(std::int64_t line, float squares) const {
    means_[line] = squares / (kScratchScale * kScratchScale) / static_cast<float>(matrix.length);
  }
  SHARDSTEP_INLINE void add_line(std::int64_t line, NeuronSquares& sums) const {
    const double inverse = inverse_root(line);
    sums.before += means_[line];
    sums.after += means_[line] * inverse * inverse;
  }
  SHARDSTEP_INLINE void set_gain(const NeuronSquares& sums) const { *gain_ = sums.gain(); }
  SHARDSTEP_INLINE float factor(std::int64_t line) const { return *gain_ * inverse_root(line); }
  SHARDSTEP_INLINE void store(std::int64_t line) const { variances_[line] = variance(line); }

  NeuronMatrix matrix;
  bool active;

 private:
  SHARDSTEP_INLINE float variance(std::int64_t line) const {
    return matrix.average.mix(variances_[line], means_[line]);
  }
  SHARDSTEP_INLINE float inverse_root(std::int64_t line) const {
    return 1 / (sqrtf(variance(line)) + 1e-10F);
  }

  float* variances_;
  float* means_;
  float* gain_;
};

}  // namespace shardstep
