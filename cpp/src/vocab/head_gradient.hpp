// From what the head's products leave to a gradient of the wanted dtype and scale.
#pragma once

#include "base/backend.hpp"
#include "vocab/head_problem.hpp"

namespace shardstep {

// Rounds float32 sums, which are in the slopes' unit, into some of a gradient's elements.
ConvertArgs rounding(const LossOptions& options, void* sums, const TensorView& gradient,
                     Interval elements);
// Likewise from a row for each computed token, into all of the input's gradient.
ConvertArgs rounding_by_token(const LossOptions& options, void* sums, const TensorView& gradient,
                              const HeadSaved& saved);

// The weight's gradient is the product of two factors: the logits' gradient and the input. With few
// tokens those are smaller than its float32 sums, so they are kept, and multiplied when the scale
// is known.
struct WeightFactors {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t width;
  Scalar scalar;
  void* memory = nullptr;

  // Whether they are to be kept, for a gradient of that dtype.
  bool serve(DType gradient, Device device) const;
  std::int64_t bytes() const { return rows * (pitch() + width) * scalar_bytes(scalar); }
  std::int64_t pitch() const { return padded_columns(columns); }
  void* by_logits(std::int64_t row) const;
  void* input(std::int64_t row) const;
};

}  // namespace shardstep
