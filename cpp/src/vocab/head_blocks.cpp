#include "vocab/head_blocks.hpp"

#include <utility>

namespace shardstep {
namespace {

// A block of whole rows reads and writes all of the weight's sums, which fewer tokens than the
// least would not hide. More than the most gain nothing.
constexpr std::int64_t kLeastTokens = 256;
constexpr std::int64_t kMostTokens = 4096;
// Any other block has this many columns, and this share of the budget.
constexpr std::int64_t kBlockColumns = 4096;
constexpr std::int64_t kBudgetShare = 8;
// To save less than this would not be worth more blocks.
constexpr std::int64_t kLeastBlockBytes = 16 << 20;
// A row of narrowed logits has this share of room to spare, and so is filled in five products.
constexpr std::int64_t kSpareShare = 30;

}  // namespace

HeadBlocks::HeadBlocks(const HeadProblem& problem, const Plan& plan, Scratch& scratch,
                       Stream stream)
    : problem_(&problem),
      backend_(&backend_for(problem.device)),
      stream_(stream),
      plan_(plan),
      scalar_(problem.scalar),
      fused_(problem.width > 0 && problem.tokens.range.size < 1 << 23 &&
             backend_->fuses_logits(scalar_)),
      copy_pitch_(round_up(problem.width, 8)),
      input_{&problem.input, problem.order()},
      weight_{&problem.weight},
      workspace_bytes_(head_workspace_bytes(*backend_)) {
  choose_sizes();
  const std::int64_t padded = padded_columns(most_columns_);
  const int bytes = scalar_bytes(scalar_);
  row_bytes_ = padded * (fused_ || narrows_ ? 2 : 4);
  if (narrows_) row_bytes_ += 2 * padded_columns(1 + padded / kSpareShare);
  scratch.reserve(workspace_, workspace_bytes_);
  if (!fused_ || (plan.pass != Pass::kLoss && !plan.factors))
    scratch.reserve(rows_, most_tokens_ * row_bytes_);
  if (narrows_ || (fused_ && plan.pass != Pass::kGradient))
    scratch.reserve(parts_, most_tokens_ * padded / LogitBlock::kPartColumns);
  if (!plan.factors && (input_.order != nullptr || !usable(problem.input)))
    scratch.reserve(input_.copy, most_tokens_ * copy_pitch_ * bytes);
  if (!usable(problem.weight)) scratch.reserve(weight_.copy, most_columns_ * copy_pitch_ * bytes);
  if (problem.bias) {
    scratch.reserve(bias_, padded_columns(problem.columns()));
    scratch.reserve(ones_, round_up(most_tokens_, 8) * bytes);
  }
}

// A block of whole rows leaves the call no larger than all the logits and the weight's gradient.
// Beside the weight's sums it may be as large as that gradient, which is made after it is freed.
std::int64_t HeadBlocks::block_budget() const {
  const std::int64_t budget = backend_->traits().logit_budget;
  if (plan_.ranks > 1) return budget;
  const std::int64_t bytes = scalar_bytes(scalar_);
  const std::int64_t width = problem_->width;
  const std::int64_t each_column =
      plan_.factors ? width * bytes
                    : problem_->rows * bytes - (plan_.weight_sums ? width * (4 - bytes) : 0);
  const std::int64_t columns = padded_columns(problem_->columns());
  const std::int64_t most = std::max(budget, plan_.weight_sums ? columns * width * bytes : 0);
  return std::clamp(each_column * columns, kLeastBlockBytes, most);
}

std::int64_t HeadBlocks::fitting_tokens(std::int64_t columns, int logit_bytes) const {
  return block_budget() / (padded_columns(columns) * logit_bytes);
}

// It lets a block have twice the tokens, and so halves the additions to the weight's sums. That is
// worth its further products only where blocks would be short and many.
bool HeadBlocks::narrowing_pays() const {
  if (fused_ || scalar_ == Scalar::kFloat32 || plan_.ranks > 1 || !plan_.weight_sums) return false;
  const std::int64_t tokens = fitting_tokens(problem_->columns(), 4);
  return tokens < kMostTokens / 2 && problem_->rows > 4 * tokens && problem_->width > 0;
}

void HeadBlocks::choose_sizes() {
  const int ranks = plan_.ranks;
  if (plan_.pass == Pass::kBoth) {
    // Ranks must agree, whatever their shards and their GPUs.
    const std::int64_t columns = (problem_->tokens.range.size + ranks - 1) / ranks;
    narrows_ = narrowing_pays();
    const bool in_16_bits = (fused_ && ranks == 1) || narrows_;
    const std::int64_t fitting = fitting_tokens(columns, in_16_bits ? 2 : 4);
    // Float32 logits take twice the room. Several ranks keep the most, for fewer collectives.
    const std::int64_t most = in_16_bits || ranks > 1 ? kMostTokens : kMostTokens / 2;
    // A fused product writes straight into the factors.
    const bool all_fit = fitting >= problem_->rows || (in_16_bits && plan_.factors);
    most_tokens_ =
        all_fit ? most : std::clamp(fitting - fitting % kLeastTokens, kLeastTokens, most);
    most_columns_ = problem_->columns();
  } else {
    most_tokens_ =
        backend_->traits().logit_budget / kBudgetShare / (kBlockColumns * (fused_ ? 2 : 4));
    // Logits that are not stored take no room.
    most_columns_ = kBlockColumns * (fused_ && plan_.pass == Pass::kLoss ? 4 : 1);
  }
  most_tokens_ = std::min(most_tokens_, problem_->rows);
  most_columns_ = std::min(most_columns_, problem_->columns());
}

std::vector<Interval> HeadBlocks::runs(std::int64_t count, std::int64_t most) {
  std::vector<Interval> result{{0, most}};
  for (std::int64_t start = most; start < count; start += most)
    result.push_back({start, std::min(start + most, count)});
  return result;
}

bool HeadBlocks::usable(const Rows& rows) const {
  const std::int64_t pitch = rows.axes[0].stride;
  // A float32 weight is rounded to the input's type, even where the products are float32.
  return rows.scalar == scalar_ && scalar_ == problem_->input.scalar && rows.rank == 1 &&
         rows.step == 1 && pitch >= problem_->width && pitch % 8 == 0 &&
         reinterpret_cast<std::uintptr_t>(rows.data) % 16 == 0;
}

void HeadBlocks::stage(Staged& matrix, Interval range) {
  const Rows& rows = *matrix.rows;
  if (matrix.copy == nullptr) {
    const std::int64_t pitch = rows.axes[0].stride;
    matrix.operand = {advance(rows.data, range.start * pitch * scalar_bytes(scalar_)), pitch};
    return;
  }
  matrix.operand = {matrix.copy, copy_pitch_};
  if (std::exchange(matrix.held, range) == range) return;
  backend_->convert({.from = rows,
                     .first = range.start,
                     .to = matrix.copy,
                     .scalar = scalar_,
                     .pitch = copy_pitch_,
                     .rows = range.size(),
                     .width = problem_->width,
                     .through = problem_->input.scalar,
                     .order = matrix.order},
                    stream_);
}

void HeadBlocks::stage_bias() {
  if (!problem_->bias) return;
  const std::int64_t columns = problem_->columns();
  backend_->clear(bias_, padded_columns(columns) * 4, stream_);
  backend_->convert({*problem_->bias, 0, bias_, Scalar::kFloat32, columns, 1, columns}, stream_);
  backend_->convert({{}, 0, ones_, scalar_, most_tokens_, 1, most_tokens_}, stream_);
}

void HeadBlocks::select(Interval tokens, Interval columns) {
  if (tokens.start == 0 && columns.start == 0) stage_bias();
  const std::optional<WeightFactors>& factors = plan_.factors;
  if (factors) input_.copy = static_cast<char*>(factors->input(tokens.start));
  void* gradient = factors ? factors->by_logits(tokens.start) : rows_;
  stage(input_, tokens);
  stage(weight_, columns);
  block_ = {.ids = problem_->tokens.ids + tokens.start,
            .first_token = tokens.start,
            .first_column = columns.start,
            .first_id = problem_->tokens.range.start + columns.start,
            .tokens = static_cast<int>(tokens.size()),
            .columns = static_cast<int>(columns.size()),
            .bias = bias_ != nullptr ? bias_ + columns.start : nullptr,
            .map = problem_->map,
            .with_moment = false,
            .with_total = problem_->tokens.smoothing > 0,
            .rows = fused_ ? gradient : rows_,
            .row_bytes = row_bytes_,
            .parts = parts_,
            .gradient = gradient,
            .gradient_row_bytes = factors ? factors->pitch() * scalar_bytes(scalar_) : row_bytes_,
            .scalar = scalar_,
            .sums = nullptr,
            .slopes = nullptr};
}

void HeadBlocks::multiply(Multiplication product) {
  if (product.m == 0 || product.n == 0) return;
  product.tf32 = problem_->tf32;
  if (product.k > 0) {
    backend_->multiply(product, {workspace_, workspace_bytes_, kUInt8, problem_->device}, stream_);
  } else if (!product.adds) {
    backend_->clear(product.d, product.m * product.pitch * 4, stream_);
  }
}

// In float32, from the place on where the first of them would lie in 16 bits.
void HeadBlocks::multiply_logits(Interval columns) {
  const std::int64_t pitch = weight_.operand.pitch;
  const std::int64_t skipped = columns.start * pitch * scalar_bytes(scalar_);
  multiply({input_.operand,
            {static_cast<const char*>(weight_.operand.data) + skipped, pitch, true},
            scalar_,
            block_.row<Float16>(0) + columns.start,
            row_bytes_ / 4,
            block_.tokens,
            columns.size(),
            problem_->width});
}

void HeadBlocks::make_logits() {
  if (!fused_) {
    multiply_logits({0, block_.columns});
  } else if (block_.tokens > 0 && block_.columns > 0) {
    backend_->fused_logits({input_.operand, weight_.operand, problem_->width, block_}, stream_);
  }
}

// Each product fills what is left of the rows, and narrowing frees half of that again.
void HeadBlocks::make_narrow_logits() {
  for (int first = 0, count = 0; first < block_.columns; first += count) {
    const auto room = static_cast<int>((row_bytes_ / 2 - first) / 2);
    count = std::min(room - room % LogitBlock::kPartColumns, block_.columns - first);
    multiply_logits({first, first + count});
    backend_->narrow_logits({block_, first, count}, stream_);
  }
}

void HeadBlocks::summarise(LogitSums* sums, bool with_moment) {
  block_.sums = sums;
  block_.with_moment = with_moment;
  if (narrows_) return make_narrow_logits();
  make_logits();
  backend_->summarise_block(block_, stream_);
}

void HeadBlocks::differentiate(const LogitSlope* slopes, const Sums& sums) {
  block_.slopes = slopes;
  if (plan_.pass == Pass::kGradient) make_logits();
  if (plan_.pass == Pass::kBoth || !fused_) backend_->differentiate_block(block_, stream_);

  const std::int64_t pitch = block_.gradient_row_bytes / scalar_bytes(scalar_);
  const std::int64_t width = problem_->width;
  const std::int64_t tokens = block_.tokens;
  const std::int64_t columns = block_.columns;
  if (sums.input != nullptr) {
    multiply({{block_.gradient, pitch},
              weight_.operand,
              scalar_,
              sums.input,
              width,
              tokens,
              width,
              columns,
              block_.first_column > 0});
  }
  if (sums.weight != nullptr) {
    multiply({{block_.gradient, pitch, true},
              input_.operand,
              scalar_,
              sums.weight,
              width,
              columns,
              width,
              tokens,
              block_.first_token > 0});
  }
  if (sums.bias != nullptr) {
    multiply({{ones_, round_up(most_tokens_, 8)},
              {block_.gradient, pitch},
              scalar_,
              sums.bias,
              columns,
              1,
              columns,
              tokens,
              block_.first_token > 0});
  }
}

}  // namespace shardstep
