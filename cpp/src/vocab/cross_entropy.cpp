// The order of work in the sharded cross entropy.
#include "shardstep/error.hpp"
#include "shardstep/vocab_rows.hpp"
#include "vocab/id_watch.hpp"
#include "vocab/rows.hpp"

namespace shardstep::detail {
namespace {

constexpr std::string_view kCall = "cross_entropy";
constexpr std::int64_t kSummaryFloats = sizeof(LogitSums) / sizeof(float);

// Every rank's summaries, this rank's if there are others, the losses and the weight.
std::int64_t floats_for(std::int64_t tokens, int ranks) {
  return (kSummaryFloats * (ranks > 1 ? ranks + 1 : 1) + 1) * tokens + 1;
}

CrossEntropyArgs args_of(const LossInputs& inputs, const VocabRange& range, Device device,
                         int ranks) {
  check_smoothing(kCall, inputs.label_smoothing);
  const Ids target = ids_of({kCall, "target"}, inputs.target, device);
  const Rows logits = rows_of({kCall, "logits"}, inputs.logits, device, inputs.target.shape,
                              range.stop - range.start);
  const Flat& saved = inputs.saved;
  if (saved.dtype != kFloat32 || saved.device != device ||
      saved.count < floats_for(target.count, ranks) ||
      reinterpret_cast<std::uintptr_t>(saved.data) % alignof(LogitSums) != 0) {
    throw ValueError(cat(kCall, ": the memory for what is saved does not fit"));
  }
  auto* all = static_cast<LogitSums*>(saved.data);
  LogitSums* own = ranks > 1 ? all + ranks * target.count : all;
  auto* losses = reinterpret_cast<float*>(own + target.count);
  return {.logits = logits,
          .target = target,
          .range = range,
          .ignore_index = inputs.ignore_index,
          .smoothing = static_cast<float>(inputs.label_smoothing),
          .ranks = ranks,
          .mean = inputs.reduction == LossReduction::kMean,
          .own = own,
          .all = all,
          .losses = losses,
          .reduced = nullptr,
          .weight = losses + target.count,
          .alarm = {}};
}

std::span<const std::int64_t> loss_shape(const LossInputs& inputs) {
  return inputs.target.shape.first(
      inputs.reduction == LossReduction::kNone ? inputs.target.shape.size() : 0);
}

}  // namespace

std::int64_t VocabRows::saved_floats(std::int64_t tokens) const {
  return floats_for(tokens, comm_ ? comm_->world_size() : 1);
}

void VocabRows::cross_entropy(const LossInputs& inputs, const TensorView& loss, Stream stream) {
  CrossEntropyArgs args =
      args_of(inputs, {vocab_size_, start_, stop_}, device_, comm_ ? comm_->world_size() : 1);
  scalars_of({kCall, "the loss"}, loss, device_, loss_shape(inputs));
  check_output({kCall, "the loss"}, loss, kFloat32);
  (inputs.reduction == LossReduction::kNone ? args.losses : args.reduced) =
      static_cast<float*>(loss.data);
  if (comm_) comm_->check_reach(kCall, device_);

  Backend& backend = backend_for(device_);
  compare(args.target, stream);
  watch_->watch({IdWatch::Kind::kLoss, &args.target, args.ignore_index, stream}, [&](Alarm alarm) {
    args.alarm = alarm;
    backend.summarise_logits(args, stream);
  });
  if (comm_) {
    const std::int64_t floats = kSummaryFloats * args.target.count;
    comm_->all_gather({args.own, floats, kFloat32, device_},
                      {args.all, floats * args.ranks, kFloat32, device_}, stream);
  }
  backend.cross_entropy(args, stream);
}

void VocabRows::cross_entropy_backward(const LossInputs& inputs, const TensorView& grad_loss,
                                       const TensorView& gradient, Stream stream) const {
  const LogitGradientArgs args{
      args_of(inputs, {vocab_size_, start_, stop_}, device_, comm_ ? comm_->world_size() : 1),
      scalars_of({kCall, "the loss's gradient"}, grad_loss, device_, loss_shape(inputs)),
      gradient.data};
  if (grad_loss.dtype != kFloat32)
    throw TypeError(cat(kCall, ": expected the loss's gradient in float32"));
  rows_of({kCall, "the gradient"}, gradient, device_, inputs.target.shape, stop_ - start_);
  check_output({kCall, "the gradient"}, gradient, inputs.logits.dtype);
  if (reinterpret_cast<std::uintptr_t>(gradient.data) % 16 != 0)
    throw ValueError(cat(kCall, ": expected a gradient that is aligned to 16 bytes"));
  backend_for(device_).logit_gradient(args, stream);
}

}  // namespace shardstep::detail
