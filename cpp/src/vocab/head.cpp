// The order of work in the head and its loss.
#include "shardstep/error.hpp"
#include "vocab/head_blocks.hpp"
#include "vocab/id_watch.hpp"

namespace shardstep::detail {
namespace {

using Pass = HeadBlocks::Pass;

float* floats_at(const std::optional<TensorView>& tensor) {
  return tensor ? static_cast<float*>(tensor->data) : nullptr;
}

// Those of a run of rows.
HeadBlocks::Sums sums_from(HeadBlocks::Sums sums, Interval tokens, const HeadProblem& problem) {
  if (sums.input != nullptr) sums.input += tokens.start * problem.width;
  return sums;
}

void sum_over_ranks(const std::optional<Communicator>& comm, float* sums,
                    const HeadProblem& problem, Stream stream) {
  if (!comm) return;
  comm->all_reduce({sums, problem.rows * problem.width, kFloat32, problem.device}, Reduction::kSum,
                   stream);
}

// Takes the memory for the wanted gradients, and completes the plan.
HeadBlocks::Sums prepare(const HeadPreparation& preparation, const HeadProblem& problem,
                         HeadBlocks::Plan& plan) {
  const auto& [input, weight, bias] = preparation.wanted;
  const auto floats = [&](HeadPart part, std::int64_t count) {
    return static_cast<float*>(preparation.memory(part, bytes_of<float>(count)));
  };
  HeadBlocks::Sums sums{};
  WeightFactors factors{problem.rows, problem.columns(), problem.width, problem.scalar};
  if (weight && factors.serve(*weight, problem.device)) {
    factors.memory = preparation.memory(HeadPart::kWeight, factors.bytes());
    plan.factors = factors;
  } else if (weight) {
    sums.weight = floats(HeadPart::kWeight, problem.columns() * problem.width);
    plan.weight_sums = true;
  }
  if (input) sums.input = floats(HeadPart::kInput, problem.rows * problem.width);
  if (bias) sums.bias = floats(HeadPart::kBias, problem.columns());
  return sums;
}

// A row's logits are complete after its last column. Then its ranks exchange their sums.
class Forward : NonCopyable {
 public:
  // `by_token` has the results that each token gets.
  Forward(const HeadCall& call, const HeadProblem& problem, const std::optional<Communicator>& comm,
          const HeadBlocks::Plan& plan, const HeadResults& by_token)
      : problem_(&problem),
        backend_(&backend_for(problem.device)),
        comm_(comm),
        ranks_(plan.ranks),
        stream_(call.stream),
        results_(by_token),
        blocks_(problem, plan, scratch_, call.stream) {
    const std::int64_t held = plan.pass == Pass::kBoth ? blocks_.most_tokens() : problem.rows;
    scratch_.reserve(own_, held);
    if (comm) scratch_.reserve(all_, held * ranks_);
    if (plan.pass == Pass::kBoth) scratch_.reserve(slopes_, held);
    scratch_.allocate(call.scratch);
  }

  void loss() {
    for (const Interval columns : blocks_.column_runs()) {
      for (const Interval tokens : blocks_.token_runs()) {
        blocks_.select(tokens, columns);
        blocks_.summarise(own_ + tokens.start, results_.entropy.has_value());
      }
    }
    conclude({0, problem_->rows});
  }

  void loss_and_sums(const HeadBlocks::Sums& sums) {
    for (const Interval tokens : blocks_.token_runs()) {
      blocks_.select(tokens, {0, problem_->columns()});
      blocks_.summarise(own_, results_.entropy.has_value());
      conclude(tokens);
      backend_->find_slopes({problem_->tokens,
                             tokens.start,
                             tokens.size(),
                             nullptr,
                             nullptr,
                             {},
                             {},
                             problem_->gain,
                             slopes_},
                            stream_);
      blocks_.differentiate(slopes_, sums_from(sums, tokens, *problem_));
    }
  }

 private:
  void conclude(Interval tokens) {
    if (comm_) {
      const auto floats = tokens.size() * static_cast<std::int64_t>(sizeof *own_ / sizeof(float));
      comm_->all_gather({own_, floats, kFloat32, problem_->device},
                        {all_, floats * ranks_, kFloat32, problem_->device}, stream_);
    }
    backend_->conclude_tokens({problem_->tokens, tokens.start, tokens.size(), comm_ ? all_ : own_,
                               ranks_, floats_at(results_.loss), floats_at(results_.entropy)},
                              stream_);
  }

  const HeadProblem* problem_;
  Backend* backend_;
  std::optional<Communicator> comm_;
  int ranks_;
  Stream stream_;
  HeadResults results_;
  Scratch scratch_;
  HeadBlocks blocks_;
  LogitSums* own_ = nullptr;
  LogitSums* all_ = nullptr;
  LogitSlope* slopes_ = nullptr;
};

}  // namespace

std::int64_t VocabRows::head(const HeadCall& call, const HeadResults& results,
                             const HeadPreparation& preparation) {
  HeadProblem problem = head_problem(call, {vocab_size_, start_, stop_}, device_);
  check_results(call, results);
  const auto& [of_input, of_weight, of_bias] = preparation.wanted;
  const bool prepares = of_input || of_weight || of_bias;
  const bool reduced = call.options.reduction != LossReduction::kNone;
  if (prepares && !reduced)
    throw ValueError(cat(kHeadCall, ": a loss for each token gets its gradients from backward"));
  if (comm_) comm_->check_reach(kHeadCall, device_);

  // Where the ranks' targets differ, all of them read as bad, so the ranks still agree on the rows.
  Backend& backend = backend_for(device_);
  const HeadResults by_token{reduced ? std::nullopt : results.loss, results.entropy};
  const std::int64_t ignored = call.options.ignore_index;
  compare(problem.target, call.stream);
  watch_->watch({IdWatch::Kind::kHead, &problem.target, ignored, call.stream}, [&](Alarm alarm) {
    backend.select_tokens({.tokens = problem.tokens,
                           .target = problem.target,
                           .ignore_index = ignored,
                           .mean = call.options.reduction == LossReduction::kMean,
                           .all = backend.capturing(call.stream),
                           .losses = floats_at(by_token.loss),
                           .entropies = floats_at(by_token.entropy),
                           .alarm = alarm},
                          call.stream);
  });
  problem.rows = saved_rows(call).count;

  HeadBlocks::Plan plan{prepares ? Pass::kBoth : Pass::kLoss, comm_ ? comm_->world_size() : 1};
  const HeadBlocks::Sums sums = prepare(preparation, problem, plan);
  Forward forward(call, problem, comm_, plan, by_token);
  prepares ? forward.loss_and_sums(sums) : forward.loss();
  if (of_input) sum_over_ranks(comm_, sums.input, problem, call.stream);
  if (reduced)
    backend.reduce_loss({problem.tokens, problem.rows, floats_at(results.loss)}, call.stream);
  return problem.rows;
}

// Columns go outermost, so that only a block's part of the weight's gradient is ever float32.
void VocabRows::head_backward(const HeadCall& call, const HeadResults& incoming,
                              const HeadGradients& gradients) const {
  HeadProblem problem = head_problem(call, {vocab_size_, start_, stop_}, device_);
  const Rows grad_loss = incoming_rows(call, incoming.loss, true);
  const Rows grad_entropy = incoming_rows(call, incoming.entropy, false);
  check_gradients(call.inputs, gradients);
  const auto [rows, divisor] = saved_rows(call);
  problem.rows = rows;
  const std::int64_t width = problem.width;

  Scratch scratch;
  HeadBlocks blocks(problem, {Pass::kGradient}, scratch, call.stream);
  HeadBlocks::Sums sums{floats_at(gradients.input), nullptr, nullptr};
  LogitSlope* slopes = nullptr;
  float* largest = nullptr;
  scratch.reserve(slopes, rows);
  scratch.reserve(largest, 1);
  if (gradients.input && (gradients.input->dtype != kFloat32 || problem.order() != nullptr))
    scratch.reserve(sums.input, rows * width);
  if (gradients.weight) scratch.reserve(sums.weight, blocks.most_columns() * width);
  if (gradients.bias) scratch.reserve(sums.bias, blocks.most_columns());
  scratch.allocate(call.scratch);

  Backend& backend = backend_for(device_);
  const auto finish = [&](ConvertArgs args) {
    args.times = largest;
    backend.convert(args, call.stream);
  };
  backend.find_slopes(
      {problem.tokens, 0, rows, largest, divisor, grad_loss, grad_entropy, problem.gain, slopes},
      call.stream);
  for (const Interval columns : blocks.column_runs()) {
    for (const Interval tokens : blocks.token_runs()) {
      blocks.select(tokens, columns);
      blocks.differentiate(slopes + tokens.start, sums_from(sums, tokens, problem));
    }
    const Interval elements{columns.start * width, columns.stop * width};
    if (gradients.weight) finish(rounding(call.options, sums.weight, *gradients.weight, elements));
    if (gradients.bias) finish(rounding(call.options, sums.bias, *gradients.bias, columns));
  }
  if (!gradients.input) return;
  sum_over_ranks(comm_, sums.input, problem, call.stream);
  finish(rounding_by_token(call.options, sums.input, *gradients.input, problem.tokens));
}

}  // namespace shardstep::detail
