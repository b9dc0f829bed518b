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

Shape saved_shape_of(const TensorView& target) {
  return {detail::HeadCall::kSavedTotals + detail::HeadCall::kSavedPerToken * target.size()};
}

}  // namespace

struct LinearCrossEntropy::State {
  detail::HeadCall call(const HeadInputs& inputs, Stream stream) {
    const Device device = inputs.weight.device;
    void* words = saved.take(bytes_of<std::int32_t>(saved_shape.front()), device, stream);
    return {{options,
             {words, kInt32, device, saved_shape},
             computed,
             [=, this](std::int64_t bytes) { return scratch.take(bytes, device, stream); },
             stream},
            inputs};
  }

  void used(Device device, Stream stream) const {
    for (const Kept* each : {&saved, &scratch}) each->used(device, stream);
    for (const Kept& each : prepared) each.used(device, stream);
  }

  LossOptions options;
  std::unique_ptr<detail::VocabRows> rows;
  detail::VocabTable table{};
  Shape saved_shape;
  std::optional<std::int64_t> computed;  // The tokens of the last `forward`, if that succeeded.
  bool with_entropy = false;
  Kept saved;
  Kept scratch;
  std::array<Kept, kGradients.size()> prepared;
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
  state.computed.reset();
  const detail::VocabTable table = whole_table(inputs.weight);
  ids_of({kHeadCall, "the target"}, inputs.target, table.device);
  check_gradients(inputs, gradients);
  if (table.shape != state.table.shape || table.device != state.table.device) {
    check();
    state.rows = std::make_unique<detail::VocabRows>(table, VocabOptions{});
    state.table = table;
  }
  state.saved_shape = saved_shape_of(inputs.target);

  std::array<Flat, kGradients.size()> taken{};
  detail::HeadPreparation preparation{
      .wanted = {}, .memory = [&](auto part, std::int64_t bytes) {
        const auto i = static_cast<std::size_t>(part);
        const TensorView gradient = (gradients.*kGradients.at(i)).value_or(TensorView{});
        const bool itself = gradient.dtype == kFloat32 && bytes == bytes_of<float>(gradient.size());
        void* memory =
            itself ? gradient.data : state.prepared.at(i).take(bytes, table.device, stream);
        taken.at(i) = {memory, bytes, kUInt8, table.device};
        return memory;
      }};
  for (std::size_t i = 0; i < kGradients.size(); ++i) {
    if (const auto& each = gradients.*kGradients.at(i)) preparation.wanted.at(i) = each->dtype;
  }
  detail::HeadCall call = state.call(inputs, stream);
  call.rows = state.rows->head(call, results, preparation);
  for (std::size_t i = 0; i < kGradients.size(); ++i) {
    const detail::PreparedGradient prepared{static_cast<detail::HeadPart>(i), taken.at(i),
                                            inputs.input.dtype};
    if (const auto& each = gradients.*kGradients.at(i))
      detail::finish_head_gradient(call, prepared, {}, *each);
  }
  state.used(table.device, stream);
  state.computed = call.rows;
  state.with_entropy = results.entropy.has_value();
}

void LinearCrossEntropy::backward(const HeadInputs& inputs, const HeadResults& incoming,
                                  const HeadGradients& gradients, Stream stream) {
  State& state = *state_;
  if (!state.computed || inputs.weight.device != state.table.device ||
      saved_shape_of(inputs.target) != state.saved_shape)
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
