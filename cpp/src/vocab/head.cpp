// The order of work in the head and its loss.
#include "shardstep/error.hpp"
#include "vocab/head_blocks.hpp"
#include "vocab/id_watch.hpp"
#include "vocab/rows.hpp"

namespace shardstep::detail {
namespace {

using Pass = HeadBlocks::Pass;

float* floats_at(const std::optional<TensorView>& tensor, std::int64_t offset = 0) {
  return tensor && tensor->data != nullptr ? static_cast<float*>(tensor->data) + offset : nullptr;
}

void sum_over_ranks(const std::optional<Communicator>& comm, float* sums,
                    const HeadProblem& problem, Stream stream) {
  if (!comm) return;
  comm->all_reduce({sums, problem.token_count() * problem.width, kFloat32, problem.device},
                   Reduction::kSum, stream);
}

// Rounds sums, which are in the slopes' unit, into some of a gradient's elements.
ConvertArgs scaling(const LossOptions& options, float* sums, const TensorView& gradient,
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

// A token's logits are complete after its last column. Then its ranks exchange their sums.
class Forward : NonCopyable {
 public:
  Forward(const HeadCall& call, const HeadProblem& problem, const std::optional<Communicator>& comm,
          Pass pass)
      : problem_(&problem),
        backend_(&backend_for(problem.device)),
        comm_(comm),
        ranks_(comm ? comm->world_size() : 1),
        stream_(call.stream),
        reduced_(call.options.reduction != LossReduction::kNone),
        blocks_(problem, pass, ranks_, scratch_, call.stream) {
    const std::int64_t held = pass == Pass::kBoth ? blocks_.most_tokens() : problem.token_count();
    scratch_.reserve(own_, held);
    if (comm) scratch_.reserve(all_, held * ranks_);
    if (pass == Pass::kBoth) scratch_.reserve(slopes_, held);
    scratch_.allocate(call.scratch);
  }

  void loss(const HeadResults& results) {
    for (const Interval columns : blocks_.column_runs()) {
      for (const Interval tokens : blocks_.token_runs()) {
        blocks_.select(tokens, columns);
        blocks_.summarise(own_ + tokens.start, results.entropy.has_value());
      }
    }
    conclude({0, problem_->token_count()}, results);
  }

  void loss_and_sums(const HeadResults& results, const HeadGradients& sums) {
    for (const Interval tokens : blocks_.token_runs()) {
      blocks_.select(tokens, {0, problem_->columns()});
      blocks_.summarise(own_, results.entropy.has_value());
      conclude(tokens, results);
      backend_->find_slopes(
          {problem_->tokens, tokens.start, tokens.size(), nullptr, {}, {}, problem_->gain, slopes_},
          stream_);
      blocks_.differentiate(slopes_, {floats_at(sums.input, tokens.start * problem_->width),
                                      floats_at(sums.weight), floats_at(sums.bias)});
    }
    if (sums.input) sum_over_ranks(comm_, floats_at(sums.input), *problem_, stream_);
  }

 private:
  void conclude(Interval tokens, const HeadResults& results) {
    if (comm_) {
      const auto floats = tokens.size() * static_cast<std::int64_t>(sizeof *own_ / sizeof(float));
      comm_->all_gather({own_, floats, kFloat32, problem_->device},
                        {all_, floats * ranks_, kFloat32, problem_->device}, stream_);
    }
    backend_->conclude_tokens(
        {problem_->tokens, tokens.start, tokens.size(), comm_ ? all_ : own_, ranks_,
         reduced_ ? nullptr : floats_at(results.loss), floats_at(results.entropy)},
        stream_);
  }

  const HeadProblem* problem_;
  Backend* backend_;
  std::optional<Communicator> comm_;
  int ranks_;
  Stream stream_;
  bool reduced_;
  Scratch scratch_;
  HeadBlocks blocks_;
  LogitSums* own_ = nullptr;
  LogitSums* all_ = nullptr;
  LogitSlope* slopes_ = nullptr;
};

}  // namespace

void VocabRows::head(const HeadCall& call, const HeadResults& results, const HeadGradients& sums) {
  HeadProblem problem = head_problem(call, {vocab_size_, start_, stop_}, device_);
  check_results(call, results);
  check_gradients(call.inputs, sums, true);
  const bool reduced = call.options.reduction != LossReduction::kNone;
  const bool with_sums = sums.input || sums.weight || sums.bias;
  if (with_sums && !reduced)
    throw ValueError(cat(kHeadCall, ": a loss for each token gets its gradients from backward"));
  if (comm_) comm_->check_reach(kHeadCall, device_);
  Forward forward(call, problem, comm_, with_sums ? Pass::kBoth : Pass::kLoss);

  Backend& backend = backend_for(device_);
  HeadTokens& tokens = problem.tokens;
  compare(tokens.target, call.stream);
  watch_->watch({IdWatch::Kind::kHead, &tokens.target, tokens.ignore_index, call.stream},
                [&](Alarm alarm) { backend.count_targets({tokens, alarm}, call.stream); });
  with_sums ? forward.loss_and_sums(results, sums) : forward.loss(results);
  if (reduced) backend.reduce_loss({tokens, floats_at(results.loss)}, call.stream);
}

// Columns go outermost, so that only a block's part of the weight's gradient is ever float32.
void VocabRows::head_backward(const HeadCall& call, const HeadResults& incoming,
                              const HeadGradients& gradients) const {
  const HeadProblem problem = head_problem(call, {vocab_size_, start_, stop_}, device_);
  const Rows grad_loss = incoming_rows(call, incoming.loss, true);
  const Rows grad_entropy = incoming_rows(call, incoming.entropy, false);
  check_gradients(call.inputs, gradients, false);
  const std::int64_t count = problem.token_count();
  const std::int64_t width = problem.width;

  Scratch scratch;
  HeadBlocks blocks(problem, Pass::kGradient, 1, scratch, call.stream);
  HeadBlocks::Sums sums{floats_at(gradients.input), nullptr, nullptr};
  LogitSlope* slopes = nullptr;
  float* largest = nullptr;
  scratch.reserve(slopes, count);
  scratch.reserve(largest, 1);
  if (gradients.input && gradients.input->dtype != kFloat32)
    scratch.reserve(sums.input, count * width);
  if (gradients.weight) scratch.reserve(sums.weight, blocks.most_columns() * width);
  if (gradients.bias) scratch.reserve(sums.bias, blocks.most_columns());
  scratch.allocate(call.scratch);

  Backend& backend = backend_for(device_);
  const auto finish = [&](float* from, const std::optional<TensorView>& to, Interval elements) {
    if (!to) return;
    ConvertArgs args = scaling(call.options, from, *to, elements);
    args.times = largest;
    backend.convert(args, call.stream);
  };
  backend.find_slopes(
      {problem.tokens, 0, count, largest, grad_loss, grad_entropy, problem.gain, slopes},
      call.stream);
  for (const Interval columns : blocks.column_runs()) {
    for (const Interval tokens : blocks.token_runs()) {
      float* input = sums.input != nullptr ? sums.input + tokens.start * width : nullptr;
      blocks.select(tokens, columns);
      blocks.differentiate(slopes + tokens.start, {input, sums.weight, sums.bias});
    }
    finish(sums.weight, gradients.weight, {columns.start * width, columns.stop * width});
    finish(sums.bias, gradients.bias, columns);
  }
  if (gradients.input) sum_over_ranks(comm_, sums.input, problem, call.stream);
  finish(sums.input, gradients.input, {0, count * width});
}

void scale_head_sums(const LossOptions& options, const TensorView& divisor,
                     const std::optional<TensorView>& grad_loss, const TensorView& sums,
                     const TensorView& gradient, Stream stream) {
  const auto floats = [&](const char* role, const TensorView& tensor, auto shape) {
    return floats_of({kHeadCall, role}, tensor, gradient.device, shape);
  };
  check_operand({kHeadCall, "the gradient"}, gradient);
  check_output({kHeadCall, "the gradient"}, gradient, gradient.dtype);
  ConvertArgs args =
      scaling(options, floats("the sums", sums, gradient.shape), gradient, {0, gradient.size()});
  args.over = floats("the divisor", divisor, Shape{});
  if (grad_loss) args.times = floats("the loss's gradient", *grad_loss, Shape{});
  backend_for(gradient.device).convert(args, stream);
}

}  // namespace shardstep::detail
