// The head and its loss for C++, with memory of its own.
#include "shardstep/linear_cross_entropy.hpp"

#include "shardstep/error.hpp"
#include "vocab/head_problem.hpp"
#include "vocab/kept.hpp"
#include "vocab/rows.hpp"

namespace shardstep {
namespace {

constexpr std::array kGradients{&HeadGradients::input, &HeadGradients::weight,
                                &HeadGradients::bias};

}  // namespace

struct LinearCrossEntropy::State {
  detail::HeadCall call(const HeadInputs& inputs, Stream stream) {
    const Device device = inputs.weight.device;
    return {inputs,
            options,
            saved.floats(saved_shape, device, stream),
            divisor.floats({}, device, stream),
            [=, this](std::int64_t bytes) { return scratch.take(bytes, device, stream); },
            stream};
  }

  void used(Device device, Stream stream) const {
    for (const Kept* each : {&saved, &divisor, &scratch}) each->used(device, stream);
    for (const Kept& each : sums) each.used(device, stream);
  }

  LossOptions options;
  std::unique_ptr<detail::VocabRows> rows;
  detail::VocabTable table{};
  Shape saved_shape;
  bool forwarded = false;
  bool with_entropy = false;
  Kept saved;
  Kept divisor;
  Kept scratch;
  std::array<Kept, kGradients.size()> sums;
};

LinearCrossEntropy::LinearCrossEntropy(const LossOptions& options)
    : state_(std::make_unique<State>()) {
  check_loss_options(options);
  state_->options = options;
}

LinearCrossEntropy::LinearCrossEntropy(LinearCrossEntropy&&) noexcept = default;
LinearCrossEntropy& LinearCrossEntropy::operator=(LinearCrossEntropy&&) noexcept = default;
LinearCrossEntropy::~LinearCrossEntropy() = default;

void LinearCrossEntropy::forward(const HeadInputs& inputs, const HeadResults& results,
                                 const HeadGradients& gradients, Stream stream) {
  State& state = *state_;
  state.forwarded = false;
  const detail::VocabTable table = whole_table(inputs.weight);
  const Ids target = ids_of({kHeadCall, "the target"}, inputs.target, table.device);
  check_gradients(inputs, gradients, false);
  if (table.shape != state.table.shape || table.device != state.table.device) {
    check();
    state.rows = std::make_unique<detail::VocabRows>(table, VocabOptions{});
    state.table = table;
  }
  state.saved_shape = {target.count, detail::HeadCall::kSavedPerToken};

  HeadGradients sums = gradients;
  for (std::size_t i = 0; i < kGradients.size(); ++i) {
    if (auto& each = sums.*kGradients.at(i); each && each->dtype != kFloat32)
      each = state.sums.at(i).floats(each->shape, table.device, stream);
  }
  const detail::HeadCall call = state.call(inputs, stream);
  state.rows->head(call, results, sums);
  for (const auto which : kGradients) {
    const auto& from = sums.*which;
    const auto& to = gradients.*which;
    if (from && to) detail::scale_head_sums(state.options, call.divisor, {}, *from, *to, stream);
  }
  state.used(table.device, stream);
  state.forwarded = true;
  state.with_entropy = results.entropy.has_value();
}

void LinearCrossEntropy::backward(const HeadInputs& inputs, const HeadResults& incoming,
                                  const HeadGradients& gradients, Stream stream) {
  State& state = *state_;
  if (!state.forwarded || inputs.weight.device != state.table.device ||
      inputs.target.size() != state.saved_shape.front())
    throw ValueError(cat(kHeadCall, ": backward expected the inputs of the last forward"));
  if (incoming.entropy && !state.with_entropy)
    throw ValueError(cat(kHeadCall, ": the entropy has a gradient, and forward did not give it"));
  state.rows->head_backward(state.call(inputs, stream), incoming, gradients);
  state.used(state.table.device, stream);
}

void LinearCrossEntropy::check() {
  if (state_->rows) state_->rows->check();
}

}  // namespace shardstep
