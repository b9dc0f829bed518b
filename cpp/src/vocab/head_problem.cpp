#include "vocab/head_problem.hpp"

#include <cmath>

#include "base/layout.hpp"
#include "shardstep/error.hpp"
#include "vocab/rows.hpp"

namespace shardstep {
namespace {

constexpr ErrorLabel kHeadWeight{kHeadCall, "the weight"};

// Its reciprocal must be a float32 too.
void check_positive(std::string_view option, double value) {
  if (!(value >= 1e-30 && value <= 1e30))
    throw ValueError(cat(kHeadCall, ": ", option, " is ", value, ", expected 1e-30 to 1e30"));
}

std::span<const std::int64_t> result_shape(const detail::HeadCall& call, bool of_loss) {
  const bool reduced = of_loss && call.options.reduction != LossReduction::kNone;
  return call.inputs.target.shape.first(reduced ? 0 : call.inputs.target.shape.size());
}

void check_apart_from(const ErrorLabel& label, const TensorView& written,
                      const HeadInputs& inputs) {
  for (const TensorView& read : {inputs.input, inputs.weight, inputs.target})
    check_apart(label, written, read);
  if (inputs.bias) check_apart(label, written, *inputs.bias);
}

}  // namespace

void check_loss_options(const LossOptions& options) {
  check_smoothing(kHeadCall, options.label_smoothing);
  check_amount({kHeadCall}, "z_loss", options.z_loss);
  check_positive("temperature", options.temperature);
  if (options.softcap) check_positive("softcap", *options.softcap);
}

detail::VocabTable whole_table(const TensorView& weight) {
  if (weight.shape.size() != 2 || weight.shape[0] < 1 || weight.shape[0] > INT32_MAX) {
    throw ValueError(cat(kHeadWeight, " has shape ", shape_text(weight.shape),
                         ", expected two axes: a vocabulary of 1 to 2^31 - 1, and the width"));
  }
  return {
      {weight.shape.begin(), weight.shape.end()}, weight.dtype, weight.device, weight.shape[0], 0};
}

float gain_of(const LossOptions& options) {
  // The entropy's slope is below 32 times its incoming gradient, and logsumexp is taken to be
  // below 2^16, as with logits in float16.
  return static_cast<float>(std::exp2(15 - std::ceil(std::log2(32 + options.z_loss * 0x1p17))));
}

HeadProblem head_problem(const detail::HeadCall& call, const VocabRange& range, Device device) {
  const auto& [input, weight, target, bias] = call.inputs;
  const LossOptions& options = call.options;
  check_loss_options(options);
  const std::int64_t width = weight.shape.empty() ? 0 : weight.shape.back();
  const std::int64_t columns = range.stop - range.start;
  const Rows rows = rows_of(kHeadWeight, weight, device, std::array{columns}, width);
  if (input.shape.empty() || input.shape.back() != width) {
    throw ValueError(cat(kHeadCall, ": the input has shape ", shape_text(input.shape),
                         ", expected a last axis of ", width, ", the weight's width"));
  }
  const auto leading = input.shape.first(input.shape.size() - 1);
  const Ids ids = ids_of({kHeadCall, "the target"}, target, device);
  check_shape({kHeadCall, "the target"}, target, leading);
  const Rows tokens = rows_of({kHeadCall, "the input"}, input, device, leading, width);
  if (weight.dtype != kFloat32 && weight.dtype != input.dtype) {
    throw TypeError(cat(kHeadWeight, " has dtype ", to_string(weight.dtype),
                        ", expected float32 or the input's, ", to_string(input.dtype)));
  }
  float* saved = floats_of({kHeadCall, "what is saved"}, call.saved, device,
                           std::array{ids.count, detail::HeadCall::kSavedPerToken});
  static_assert(sizeof(Softmax) == detail::HeadCall::kSavedPerToken * sizeof(float));
  const double cap = options.softcap.value_or(0);
  return {.input = tokens,
          .weight = rows,
          .bias = bias ? std::optional(rows_of({kHeadCall, "the bias"}, *bias, device, {}, columns))
                       : std::nullopt,
          .width = width,
          .tokens = {.target = ids,
                     .range = range,
                     .ignore_index = options.ignore_index,
                     .smoothing = static_cast<float>(options.label_smoothing),
                     .z_loss = static_cast<float>(options.z_loss),
                     .mean = options.reduction == LossReduction::kMean,
                     .softmax = reinterpret_cast<Softmax*>(saved),
                     .divisor = floats_of({kHeadCall, "the divisor"}, call.divisor, device, {})},
          .map = {static_cast<float>(1 / options.temperature), static_cast<float>(cap),
                  cap != 0 ? static_cast<float>(1 / cap) : 0},
          .gain = gain_of(options),
          .tf32 = options.allow_tf32,
          .device = device};
}

void check_results(const detail::HeadCall& call, const HeadResults& results) {
  if (!results.loss) throw ValueError(cat(kHeadCall, ": expected a tensor for the loss"));
  const auto check = [&](const char* role, const TensorView& result, bool of_loss) {
    floats_of({kHeadCall, role}, result, call.inputs.weight.device, result_shape(call, of_loss));
    check_apart_from({kHeadCall, role}, result, call.inputs);
  };
  check("the loss", *results.loss, true);
  if (results.entropy) check("the entropy", *results.entropy, false);
}

Rows incoming_rows(const detail::HeadCall& call, const std::optional<TensorView>& incoming,
                   bool of_loss) {
  if (!incoming) return {};
  const ErrorLabel label{kHeadCall, of_loss ? "the loss's gradient" : "the entropy's gradient"};
  check_dtype(label, incoming->dtype, {kFloat32});
  return scalars_of(label, *incoming, call.inputs.weight.device, result_shape(call, of_loss));
}

void check_gradients(const HeadInputs& inputs, const HeadGradients& gradients, bool sums) {
  const auto check = [&](const char* role, const std::optional<TensorView>& gradient,
                         const std::optional<TensorView>& of) {
    if (!gradient) return;
    const ErrorLabel label{kHeadCall, role};
    if (!of) throw ValueError(cat(label, " is wanted, and there is no bias"));
    check_operand(label, *gradient);
    check_device(label, *gradient, inputs.weight.device);
    check_shape(label, *gradient, of->shape);
    check_output(label, *gradient, sums ? kFloat32 : gradient->dtype);
    check_apart_from(label, *gradient, inputs);
  };
  check("the input's gradient", gradients.input, inputs.input);
  check("the weight's gradient", gradients.weight, inputs.weight);
  check("the bias's gradient", gradients.bias, inputs.bias);
}

}  // namespace shardstep
