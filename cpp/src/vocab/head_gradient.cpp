#include "vocab/head_gradient.hpp"

#include "base/layout.hpp"
#include "shardstep/error.hpp"
#include "vocab/rows.hpp"

namespace shardstep {
namespace {

constexpr ErrorLabel kGradient{kHeadCall, "the gradient"};
// The factors' product comes at the peak of memory, and has enough tiles without splitting its
// sums.
constexpr std::int64_t kFactorsWorkspace = 1 << 20;

void check_size(const Flat& memory, std::int64_t bytes, Device device) {
  if (memory.bytes() < bytes || memory.device != device)
    throw ValueError(cat(kGradient, " expected the ", bytes, " bytes that forward prepared"));
}

// `scale` says what the sums are to be multiplied by.
void multiply_factors(const detail::HeadContext& context, const WeightFactors& factors,
                      ConvertArgs scale, const TensorView& gradient) {
  Backend& backend = backend_for(gradient.device);
  if (factors.rows == 0)
    return backend.clear(gradient.data, gradient.size() * gradient.dtype.bytes(), context.stream);
  const std::int64_t workspace = std::min(head_workspace_bytes(backend), kFactorsWorkspace);
  void* scratch = context.scratch(workspace + 256);
  const Scalar result = scale.scalar;
  scale.from = {.data = &static_cast<HeadTotals*>(context.saved.data)->unit, .axes = {{2, 1}}};
  scale.to = advance(scratch, workspace);
  scale.scalar = Scalar::kFloat32;
  scale.pitch = Multiplication::kZeroAt;
  scale.rows = 2;
  scale.width = 1;
  backend.convert(scale, context.stream);
  backend.multiply({.a = {factors.by_logits(0), factors.pitch(), true},
                    .b = {factors.input(0), factors.width},
                    .scalar = factors.scalar,
                    .d = gradient.data,
                    .pitch = factors.width,
                    .m = factors.columns,
                    .n = factors.width,
                    .k = factors.rows,
                    .tf32 = context.options.allow_tf32,
                    .result = result,
                    .factor = static_cast<const float*>(scale.to)},
                   {scratch, workspace, kUInt8, gradient.device}, context.stream);
}

}  // namespace

ConvertArgs rounding(const LossOptions& options, void* sums, const TensorView& gradient,
                     Interval elements) {
  return {.from = {.data = sums, .axes = {{1, 0}}},
          .first = 0,
          .to = advance(gradient.data, elements.start * gradient.dtype.bytes()),
          .scalar = scalar_of(gradient.dtype).value_or(Scalar::kFloat32),
          .pitch = elements.size(),
          .rows = 1,
          .width = elements.size(),
          .factor = 1 / (options.temperature * gain_of(options))};
}

ConvertArgs rounding_by_token(const LossOptions& options, void* sums, const TensorView& gradient,
                              const HeadSaved& saved) {
  const std::int64_t width = gradient.shape.back();
  ConvertArgs args = rounding(options, sums, gradient, {0, width});
  args.rows = width > 0 ? gradient.size() / width : 0;
  args.from.axes[0] = {args.rows, width};
  args.order = saved.row;
  return args;
}

// cuBLAS rounds a product only to its operands' type, and quickly only in aligned rows.
bool WeightFactors::serve(DType gradient, Device device) const {
  return bytes() < 4 * columns * width && width % 8 == 0 &&
         (!device.is_cuda() || gradient == kFloat32 || scalar_of(gradient) == scalar);
}

void* WeightFactors::by_logits(std::int64_t row) const {
  return advance(memory, row * pitch() * scalar_bytes(scalar));
}

void* WeightFactors::input(std::int64_t row) const {
  return advance(by_logits(rows), row * width * scalar_bytes(scalar));
}

void detail::finish_head_gradient(const HeadContext& context, const PreparedGradient& prepared,
                                  const std::optional<TensorView>& grad_loss,
                                  const TensorView& gradient) {
  const Device device = gradient.device;
  check_operand(kGradient, gradient);
  check_output(kGradient, gradient, gradient.dtype);
  const std::int64_t tokens = saved_tokens(context.saved);
  const HeadSaved saved = head_saved(context.saved, device, tokens);
  const auto& [part, memory, input_dtype] = prepared;

  ConvertArgs args = rounding(context.options, memory.data, gradient, {0, gradient.size()});
  std::int64_t sums = gradient.size();
  if (part == HeadPart::kInput) {
    args = rounding_by_token(context.options, memory.data, gradient, saved);
    sums = context.rows.value_or(tokens) * args.width;
  }
  args.over = &saved.totals->divisor;
  if (grad_loss) args.times = floats_of({kHeadCall, "the loss's gradient"}, *grad_loss, device, {});
  if (part == HeadPart::kWeight) {
    const SavedRows rows = saved_rows(context);
    args.over = rows.divisor;
    const WeightFactors factors{rows.count, gradient.shape.front(), gradient.shape.back(),
                                operand_scalar(input_dtype, device), memory.data};
    if (factors.serve(gradient.dtype, device)) {
      check_size(memory, factors.bytes(), device);
      return multiply_factors(context, factors, args, gradient);
    }
  }
  check_size(memory, 4 * sums, device);
  backend_for(device).convert(args, context.stream);
}

}  // namespace shardstep
