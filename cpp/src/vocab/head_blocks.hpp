// A head's logits, one block at a time: the block's size and memory, and its three products.
#pragma once

#include <functional>

#include "base/backend.hpp"
#include "base/layout.hpp"
#include "vocab/head_gradient.hpp"

namespace shardstep {

// Lays arrays out in one allocation, and tells each its place once that is made.
class Scratch : NonCopyable {
 public:
  template <class T>
  void reserve(T*& place, std::int64_t count) {
    places_.emplace_back(
        [&place, at = bytes_](void* memory) { place = static_cast<T*>(advance(memory, at)); });
    bytes_ += round_up(count * static_cast<std::int64_t>(sizeof(T)), 256);
  }

  void allocate(const std::function<void*(std::int64_t)>& source) const {
    void* memory = source(bytes_);
    for (const auto& place : places_) place(memory);
  }

 private:
  std::int64_t bytes_ = 0;
  std::vector<std::function<void(void*)>> places_;
};

class HeadBlocks : NonCopyable {
 public:
  enum class Pass : std::uint8_t {
    kLoss,
    kBoth,  // A block has whole rows, so it can be summarised and then differentiated.
    kGradient,
  };

  // Float32 sums of the block's tokens, and of its columns. Those that are null are not wanted.
  struct Sums {
    float* input;
    float* weight;
    float* bias;
  };

  struct Plan {
    Pass pass;
    int ranks = 1;
    // Only for kBoth: where to keep the blocks' factors, or whether there are sums for the weight.
    std::optional<WeightFactors> factors{};
    bool weight_sums = false;
  };

  // `scratch` must be allocated before any other call.
  HeadBlocks(const HeadProblem& problem, const Plan& plan, Scratch& scratch, Stream stream);

  // The blocks' ranges. There is at least one of each, which may be empty. In kBoth, all ranks have
  // the same runs of tokens.
  std::vector<Interval> token_runs() const { return runs(problem_->rows, most_tokens_); }
  std::vector<Interval> column_runs() const { return runs(problem_->columns(), most_columns_); }
  std::int64_t most_tokens() const { return most_tokens_; }
  std::int64_t most_columns() const { return most_columns_; }

  // The next calls are about this block.
  void select(Interval tokens, Interval columns);
  void summarise(LogitSums* sums, bool with_moment);
  // The first block that has a token, or a column, overwrites its sums, and the others add.
  void differentiate(const LogitSlope* slopes, const Sums& sums);

 private:
  // A matrix as the products read it: where it lies, or through a copy of some of its rows.
  struct Staged {
    const Rows* rows;
    const std::int32_t* order = nullptr;
    char* copy = nullptr;
    Interval held{};
    Multiplication::Operand operand{};
  };

  static std::vector<Interval> runs(std::int64_t count, std::int64_t most);
  std::int64_t block_budget() const;
  std::int64_t fitting_tokens(std::int64_t columns, int logit_bytes) const;
  bool narrowing_pays() const;
  void choose_sizes();
  bool usable(const Rows& rows) const;
  void stage(Staged& matrix, Interval range);
  void stage_bias();
  void multiply_logits(Interval columns);
  void make_logits();
  void make_narrow_logits();
  void multiply(Multiplication product);

  const HeadProblem* problem_;
  Backend* backend_;
  Stream stream_;
  Plan plan_;
  Scalar scalar_;
  bool fused_;
  bool narrows_ = false;  // Plain products' logits are narrowed to what a fused one leaves.
  std::int64_t most_tokens_ = 0;
  std::int64_t most_columns_ = 0;
  std::int64_t copy_pitch_;
  Staged input_;
  Staged weight_;
  char* workspace_ = nullptr;
  std::int64_t workspace_bytes_;
  char* rows_ = nullptr;
  std::int64_t row_bytes_ = 0;
  LogitSums* parts_ = nullptr;
  float* bias_ = nullptr;
  char* ones_ = nullptr;  // One for each token. The bias's gradient is their product with a block.
  LogitBlock block_{};
};

}  // namespace shardstep
