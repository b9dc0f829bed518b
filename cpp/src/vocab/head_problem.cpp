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

Scalar operand_scalar(DType input, Device device) {
  return device.is_cuda() ? scalar_of(input).value_or(Scalar::kFloat32) : Scalar::kFloat32;
}

std::int64_t padded_columns(std::int64_t columns) {
  return round_up(std::max<std::int64_t>(columns, 1), LogitBlock::kPartColumns);
}

std::int64_t head_workspace_bytes(const Backend& backend) {
  return std::min<std::int64_t>(backend.traits().workspace_bytes, 16 << 20);
}

float gain_of(const LossOptions& options) {
  // The entropy's slope is below 32 times its incoming gradient, and logsumexp is taken to be
  // below 2^16, as with logits in float16.
  return static_cast<float>(std::exp2(15 - std::ceil(std::log2(32 + options.z_loss * 0x1p17))));
}

std::int64_t saved_tokens(const TensorView& saved) {
  return (saved.size() - detail::HeadCall::kSavedTotals) / detail::HeadCall::kSavedPerToken;
}

HeadSaved head_saved(const TensorView& saved, Device device, std::int64_t tokens) {
  constexpr std::int64_t kTotals = detail::HeadCall::kSavedTotals;
  constexpr std::int64_t kEach = detail::HeadCall::kSavedPerToken;
  static_assert(sizeof(HeadTotals) == 4 * kTotals && sizeof(Softmax) == 4 * (kEach - 3));
  const ErrorLabel label{kHeadCall, "what is saved"};
  check_memory(label, saved);
  check_device(label, saved, device);
  check_shape(label, saved, std::array{kTotals + kEach * std::max<std::int64_t>(tokens, 0)});
  check_output(label, saved, kInt32);
  auto* words = static_cast<std::int32_t*>(saved.data) + kTotals;
  return {static_cast<HeadTotals*>(saved.data), reinterpret_cast<Softmax*>(words + 3 * tokens),
          words, words + tokens, words + 2 * tokens};
}

SavedRows saved_rows(const detail::HeadContext& context) {
  const auto* totals = static_cast<const HeadTotals*>(context.saved.data);
  if (context.rows) return {*context.rows, &totals->divisor};
  Backend& backend = backend_for(context.saved.device);
  if (backend.capturing(context.stream))
    return {saved_tokens(context.saved), &totals->divisor_of_all};
  std::int32_t rows = 0;
  backend.transfer(&rows, &totals->rows, sizeof rows, context.stream);
  backend.synchronize(context.stream);
  return {rows, &totals->divisor};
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
  const double cap = options.softcap.value_or(0);
  return {
      .input = tokens,
      .weight = rows,
      .bias = bias ? std::optional(rows_of({kHeadCall, "the bias"}, *bias, device, {}, columns))
                   : std::nullopt,
      .width = width,
      .scalar = operand_scalar(input.dtype, device),
      .target = ids,
      .tokens = {head_saved(call.saved, device, ids.count), range,
                 static_cast<float>(options.label_smoothing), static_cast<float>(options.z_loss)},
      .rows = ids.count,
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

void check_gradients(const HeadInputs& inputs, const HeadGradients& gradients) {
  const auto check = [&](const char* role, const std::optional<TensorView>& gradient,
                         const std::optional<TensorView>& of) {
    if (!gradient) return;
    const ErrorLabel label{kHeadCall, role};
    if (!of) throw ValueError(cat(label, " is wanted, and there is no bias"));
    check_operand(label, *gradient);
    check_device(label, *gradient, inputs.weight.device);
    check_shape(label, *gradient, of->shape);
    check_output(label, *gradient, gradient->dtype);
    check_apart_from(label, *gradient, inputs);
  };
  check("the input's gradient", gradients.input, inputs.input);
  check("the weight's gradient", gradients.weight, inputs.weight);
  check("the bias's gradient", gradients.bias, inputs.bias);
}

}  // namespace shardstep
