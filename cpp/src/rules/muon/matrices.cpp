#include "rules/muon/matrices.hpp"

#include <algorithm>
#include <cmath>

#include "shardstep/error.hpp"

namespace shardstep {
namespace {

// BLAS counts in 32 bits, and sides are padded.
constexpr std::int64_t kLongestSide = (std::int64_t{1} << 31U) - 64;

struct Stack {
  std::int64_t count;
  std::int64_t rows;
  std::int64_t cols;
};

Stack stack_of(const ErrorLabel& label, const Shape& shape, Muon::Matrices matrices) {
  if (shape.size() < 2) {
    throw ValueError(
        cat(label, " has shape ", shape_text(shape),
            ", but Muon takes matrices: give it to AdamW, or let Muon.for_model make the groups"));
  }
  if (shape.size() > 2 && matrices == Muon::Matrices::kPlain) {
    throw ValueError(cat(label, " has shape ", shape_text(shape),
                         R"(; more than two axes need matrices="flatten" (convolutions) or )"
                         R"(matrices="batch" (stacked experts))"));
  }
  const std::span<const std::int64_t> axes = shape;
  const auto size = [](std::span<const std::int64_t> part) {
    return TensorView{.shape = part}.size();
  };
  if (matrices == Muon::Matrices::kFlatten) return {1, shape.front(), size(axes.subspan(1))};
  return {size(axes.first(shape.size() - 2)), shape[shape.size() - 2], shape.back()};
}

std::vector<std::int64_t> blocks_of(const ErrorLabel& label, std::int64_t outputs,
                                    const Muon& rule) {
  if (rule.split.empty()) return {outputs};
  std::int64_t left = outputs;
  for (const std::int64_t block : rule.split) left = block > 0 && left >= 0 ? left - block : -1;
  if (left != 0) {
    throw ValueError(cat(label, " has ", outputs, " outputs, but split is ", shape_text(rule.split),
                         "; expected positive sizes that add up to that"));
  }
  return rule.split;
}

double lr_scale_of(const Matrix& matrix, const Muon& rule) {
  const auto outputs = static_cast<double>(rule.transposed ? matrix.cols : matrix.rows);
  const auto inputs = static_cast<double>(rule.transposed ? matrix.rows : matrix.cols);
  if (rule.adjust_lr == Muon::AdjustLr::kMatchRmsAdamW)
    return 0.2 * std::sqrt(std::max(outputs, inputs));
  if (rule.adjust_lr == Muon::AdjustLr::kSpectralUnclamped) return std::sqrt(outputs / inputs);
  return std::sqrt(std::max(1.0, outputs / inputs));
}

}  // namespace

std::vector<Matrix> matrices_of(const ErrorLabel& label, const Shape& shape, Interval interval,
                                const Muon& rule) {
  const Stack stack = stack_of(label, shape, rule.matrices);
  const auto blocks = blocks_of(label, rule.transposed ? stack.cols : stack.rows, rule);
  if (stack.count * stack.rows * stack.cols == 0) return {};
  if (std::max(stack.rows, stack.cols) > kLongestSide) {
    throw ValueError(cat(label, " has shape ", shape_text(shape),
                         ", expected matrices with at most ", kLongestSide, " rows and columns"));
  }

  std::vector<Matrix> matrices;
  for (std::int64_t index = 0; index < stack.count; ++index) {
    std::int64_t origin = index * stack.rows * stack.cols - interval.start;
    for (const std::int64_t block : blocks) {
      Matrix matrix{stack.rows, stack.cols, origin, stack.cols, {}, 0, 0, origin + interval.start};
      (rule.transposed ? matrix.cols : matrix.rows) = block;
      matrix.held = {matrix.elements_before(interval.start), matrix.elements_before(interval.stop)};
      matrix.lr_scale = lr_scale_of(matrix, rule);
      matrices.push_back(matrix);
      origin += rule.transposed ? block : block * stack.cols;
    }
  }
  return matrices;
}

}  // namespace shardstep
