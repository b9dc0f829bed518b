// Checks the arguments of the head and its loss, and describes them to the kernels.
#pragma once

#include "kernels/head.hpp"
#include "shardstep/vocab_rows.hpp"

namespace shardstep {

inline constexpr std::string_view kHeadCall = "linear_cross_entropy";

struct HeadProblem {
  Rows input;
  Rows weight;
  std::optional<Rows> bias;  // One row.
  std::int64_t width;
  HeadTokens tokens;
  LogitMap map;
  float gain;  // See SlopeArgs.
  bool tf32;
  Device device;

  std::int64_t token_count() const { return tokens.target.count; }
  std::int64_t columns() const { return tokens.range.stop - tokens.range.start; }
};

void check_loss_options(const LossOptions& options);
// Throws unless the weight has two axes.
detail::VocabTable whole_table(const TensorView& weight);
HeadProblem head_problem(const detail::HeadCall& call, const VocabRange& range, Device device);

// A power of two that keeps small probabilities, and the largest slope, within float16.
float gain_of(const LossOptions& options);

void check_results(const detail::HeadCall& call, const HeadResults& results);
// A float32 for each token, or no data.
Rows incoming_rows(const detail::HeadCall& call, const std::optional<TensorView>& incoming,
                   bool of_loss);
// With `sums`, they must be float32.
void check_gradients(const HeadInputs& inputs, const HeadGradients& gradients, bool sums);

}  // namespace shardstep
