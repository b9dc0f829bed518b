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
  if (matrices == Muon::Matrices::kFlatten) return {1, shape.front(), size_of(axes.subspan(1))};
  return {size_of(axes.first(shape.size() - 2)), shape[shape.size() - 2], shape.back()};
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

Matrix block_of(const Stack& stack, std::int64_t outputs, const Muon& rule) {
  const std::int64_t inputs = rule.transposed ? stack.rows : stack.cols;
  const bool by_outputs = rule.normuon_axis == Muon::NeuronAxis::kOutputs || outputs >= inputs;
  Matrix matrix{stack.rows, stack.cols, 0, by_outputs != rule.transposed};
  (rule.transposed ? matrix.cols : matrix.rows) = outputs;
  matrix.lr_scale = lr_scale_of(matrix, rule);
  return matrix;
}

// Indices that follow one another both in a box and in its tensor.
struct Run {
  std::int64_t in_box;
  std::int64_t in_tensor;
  std::int64_t count;
};

// Reads the axes [first, last) as one, and returns the box's runs along it.
std::vector<Run> runs_along(const Box& box, const Shape& shape, std::size_t first,
                            std::size_t last) {
  std::vector<Run> runs{{0, 0, 1}};
  for (std::size_t axis = first; axis < last; ++axis) {
    const std::int64_t size = box.size[axis];
    std::vector<Run> finer;
    for (const Run& run : runs) {
      const bool joined = size == shape[axis];
      for (std::int64_t i = 0; i < (joined ? 1 : run.count); ++i) {
        finer.push_back({(run.in_box + i) * size,
                         (run.in_tensor + i) * shape[axis] + box.offset[axis],
                         joined ? run.count * size : size});
      }
    }
    runs = std::move(finer);
  }
  return runs;
}

Run clipped(const Run& run, Interval block) {
  const Interval both = overlap({run.in_tensor, run.in_tensor + run.count}, block);
  return {run.in_box + both.start - run.in_tensor, both.start - block.start, both.size()};
}

class PatchCutter {
 public:
  PatchCutter(const Shape& shape, const Muon& rule)
      : shape_(&shape),
        transposed_(rule.transposed),
        row_axis_(rule.matrices == Muon::Matrices::kFlatten ? 0 : shape.size() - 2),
        stack_(stack_of({}, shape, rule.matrices)),
        blocks_(blocks_of({}, transposed_ ? stack_.cols : stack_.rows, rule)),
        patches_(size_of(shape) > 0 ? stack_.count * blocks_.size() : 0) {}

  void add(std::size_t index, const Region& region) {
    const Box& box = region.box();
    const Run rows{0, box.offset[row_axis_], box.size[row_axis_]};
    const std::vector<Run> cols = runs_along(box, *shape_, row_axis_ + 1, shape_->size());
    const std::int64_t pitch = size_of(std::span(box.size).subspan(row_axis_ + 1));
    const std::int64_t layer = rows.count * pitch;
    const Interval held = region.interval();
    const Interval touched{held.start / layer, (held.stop + layer - 1) / layer};
    for (const Run& run : runs_along(box, *shape_, 0, row_axis_)) {
      const Interval own = overlap({run.in_box, run.in_box + run.count}, touched);
      for (std::int64_t i = own.start; i < own.stop; ++i) {
        const Layer one{index, run.in_tensor + i - run.in_box, i * layer - held.start, pitch,
                        held.size()};
        for (const Run& some : cols) add_rectangle(one, rows, some);
      }
    }
  }

  std::vector<std::vector<Patch>> patches() && { return std::move(patches_); }

 private:
  // One matrix of the stack, before `split`, as a region holds it.
  struct Layer {
    std::size_t region;
    std::int64_t index;
    std::int64_t origin;
    std::int64_t pitch;
    std::int64_t region_size;
  };

  void add_rectangle(const Layer& layer, const Run& all_rows, const Run& all_cols) {
    Interval block;
    for (std::size_t i = 0; i < blocks_.size(); ++i) {
      block = {block.stop, block.stop + blocks_[i]};
      const Run rows = transposed_ ? all_rows : clipped(all_rows, block);
      const Run cols = transposed_ ? clipped(all_cols, block) : all_cols;
      const std::int64_t origin = layer.origin + rows.in_box * layer.pitch + cols.in_box;
      const auto before = [&](std::int64_t position) {
        const std::int64_t count = std::max<std::int64_t>(position - origin, 0);
        return std::min(
            count / layer.pitch * cols.count + std::min(count % layer.pitch, cols.count),
            rows.count * cols.count);
      };
      const Interval held{before(0), before(layer.region_size)};
      if (held.size() == 0) continue;
      patches_[layer.index * blocks_.size() + i].push_back(
          {layer.region, rows.in_tensor, cols.in_tensor, cols.count, origin, layer.pitch, held});
    }
  }

  const Shape* shape_;
  bool transposed_;
  std::size_t row_axis_;
  Stack stack_;
  std::vector<std::int64_t> blocks_;
  std::vector<std::vector<Patch>> patches_;
};

}  // namespace

std::vector<Matrix> matrices_of(const ErrorLabel& label, const Shape& shape, const Muon& rule) {
  const Stack stack = stack_of(label, shape, rule.matrices);
  const auto blocks = blocks_of(label, rule.transposed ? stack.cols : stack.rows, rule);
  if (stack.count * stack.rows * stack.cols == 0) return {};
  if (std::max(stack.rows, stack.cols) > kLongestSide) {
    throw ValueError(cat(label, " has shape ", shape_text(shape),
                         ", expected matrices with at most ", kLongestSide, " rows and columns"));
  }

  std::vector<Matrix> matrices;
  std::int64_t lines = 0;
  for (std::int64_t index = 0; index < stack.count; ++index) {
    for (const std::int64_t block : blocks) {
      Matrix& matrix = matrices.emplace_back(block_of(stack, block, rule));
      matrix.first_line = lines;
      lines += matrix.lines();
    }
  }
  return matrices;
}

Shape lines_of(const Shape& shape, const Muon& rule) {
  const Stack stack = stack_of({}, shape, rule.matrices);
  Shape lines;
  if (rule.matrices == Muon::Matrices::kBatch) lines.assign(shape.begin(), shape.end() - 2);
  lines.push_back(0);
  for (const std::int64_t block : blocks_of({}, rule.transposed ? stack.cols : stack.rows, rule))
    lines.back() += block_of(stack, block, rule).lines();
  return lines;
}

std::vector<std::vector<Patch>> patches_of(const Shape& shape, const Muon& rule,
                                           std::span<const Region> regions) {
  PatchCutter cutter(shape, rule);
  for (std::size_t index = 0; index < regions.size(); ++index) cutter.add(index, regions[index]);
  return std::move(cutter).patches();
}

}  // namespace shardstep
