// Checks the arguments of the head and its loss, and describes them to the kernels.
#pragma once

#include "base/backend.hpp"
#include "shardstep/vocab_rows.hpp"

namespace shardstep {

inline constexpr std::string_view kHeadCall = "linear_cross_entropy";

struct HeadProblem {
  Rows input;
  Rows weight;
  std::optional<Rows> bias;  // One row.
  std::int64_t width;
  Scalar scalar;  // Of the products' operands.
  Ids target;
  HeadTokens tokens;
  std::int64_t rows;  // The tokens that are computed. It is set once they have been selected.
  LogitMap map;
  float gain;  // See SlopeArgs.
  bool tf32;
  Device device;

  std::int64_t columns() const { return tokens.range.stop - tokens.range.start; }
  // Each row's token, or null if that is the row's own number.
  const std::int32_t* order() const { return rows == target.count ? nullptr : tokens.order; }
};

// Where the saved arrays lie.
HeadSaved head_saved(const TensorView& saved, Device device, std::int64_t tokens);
std::int64_t saved_tokens(const TensorView& saved);

struct SavedRows {
  std::int64_t count;
  const float* divisor;  // On the device.
};

// Waits for the stream, unless the context has the count or the stream is being captured.
SavedRows saved_rows(const detail::HeadContext& context);

void check_loss_options(const LossOptions& options);
// Throws unless the weight has two axes.
detail::VocabTable whole_table(const TensorView& weight);
HeadProblem head_problem(const detail::HeadCall& call, const VocabRange& range, Device device);

// The type in which the products take their operands.
Scalar operand_scalar(DType input, Device device);
// A row of logits has room for whole parts.
std::int64_t padded_columns(std::int64_t columns);
std::int64_t head_workspace_bytes(const Backend& backend);

// A power of two that keeps small probabilities, and the largest slope, within float16.
float gain_of(const LossOptions& options);

void check_results(const detail::HeadCall& call, const HeadResults& results);
// A float32 for each token, or no data.
Rows incoming_rows(const detail::HeadCall& call, const std::optional<TensorView>& incoming,
                   bool of_loss);
void check_gradients(const HeadInputs& inputs, const HeadGradients& gradients);

}  // namespace shardstep
