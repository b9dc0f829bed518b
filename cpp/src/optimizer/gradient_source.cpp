#include "optimizer/gradient_source.hpp"

#include "base/checks.hpp"
#include "shardstep/error.hpp"

namespace shardstep {

GradientSource::GradientSource(const ParamTable& params, const Ranks& ranks, Memory memory,
                               const GradientSource* previous, Stream stream)
    : params_(&params), memory_(std::move(memory)), presence_(params.trained().size()) {
  if (previous != nullptr) {
    zero_ = previous->zero_;
    sums_ = previous->sums_;
    reduced_ = previous->reduced_;
  } else if (ranks.comm && ranks.zero) {
    std::vector<std::int64_t> widths;
    for (const Param& param : params.trained()) widths.push_back(param.weight.dtype().bytes());
    zero_ = std::make_shared<Zero>(params.device(), *ranks.comm, params.partition(),
                                   std::move(widths), memory_, stream);
    reduced_ = std::make_shared<GradAccumulator>(params, zero_, memory_.resident(), stream);
    if (!memory_.offloads()) sums_ = reduced_;
  }
}

void GradientSource::take(std::string_view call, Gradients gradients, const GuardOptions& guard) {
  params_->match(call, gradients, given_);
  for (const Param& param : params_->trained()) {
    const Presence kind = param.handling.stand_in ? Presence::kStandIn : Presence::kOwn;
    presence_[param.row] = given_[param.row] != nullptr ? kind : Presence::kAbsent;
  }
  if (micro_batches() > 0 && fixed_scale(guard) != sums_->loss_scale) {
    throw ValueError(cat(call, ": loss_scale is ", scale_text(fixed_scale(guard)),
                         ", expected the open window's ", scale_text(sums_->loss_scale)));
  }
}

void GradientSource::refuse_beside_window() const {
  for (std::size_t row = 0; micro_batches() > 0 && row < given_.size(); ++row) {
    if (presence_[row] != Presence::kOwn) continue;
    throw ValueError(cat("step: got a gradient of ", quote(params_->trained()[row].name),
                         " while a window is open, expected it to go through accumulate"));
  }
}

Unscale GradientSource::stage(const StepContext& step, const View& absent) {
  const double scale = fixed_scale(step.guard).value_or(1);
  Unscale unscale{check_loss_scale("step", scale)};
  if (micro_batches() > 0) {
    unscale.count = sums_->total_count();
  } else if (zero_) {
    const Phase phase("shardstep: reduce gradients");
    step.tables.set_gradients(given_);
    step.tables.flush_gradients(step.staging);
    reduced_->add(step.tables.tables().gradients, presence_, true, step.options.stream);
    unscale.factor = static_cast<float>(1 / scale / zero_->comm().world_size());
  } else {
    step.tables.set_gradients(given_, absent);
    return unscale;
  }
  const GradAccumulator& staged = micro_batches() > 0 ? *sums_ : *reduced_;
  for (std::size_t row = 0; row < presence_.size(); ++row) {
    presence_[row] = staged.presence(row);
    const bool added = presence_[row] != Presence::kAbsent;
    // Sums hold zeros where nothing was added, and under ZeRO another rank may have.
    step.tables.set_gradient(row, added || absent.data != nullptr ? staged.view(row) : absent);
  }
  return unscale;
}

void GradientSource::end_step(const StepContext& step) {
  if (zero_) {
    const Phase phase("shardstep: gather weights");
    zero_->gather(step.tables.whole_weights(), step.options.stream);
  }
  if (sums_) sums_->micro_batches = 0;
}

void GradientSource::accumulate(StepTables& tables, Staging& staging, const Count& count,
                                const GuardOptions& guard, Stream stream) {
  const bool first = sums_->micro_batches == 0;
  tables.set_gradients(given_);
  tables.flush_gradients(staging);
  sums_->add(tables.tables().gradients, presence_, first, stream);
  sums_->add_count(count, first, stream);
  ++sums_->micro_batches;
  sums_->loss_scale = fixed_scale(guard);
}

const std::shared_ptr<GradAccumulator>& GradientSource::sums(Stream stream) {
  if (!sums_) sums_ = std::make_shared<GradAccumulator>(*params_, zero_, memory_, stream);
  return sums_;
}

void GradientSource::set_window(const std::optional<Window>& window,
                                const std::vector<bool>& pending, const GuardOptions& guard,
                                Stream stream) {
  if (window) {
    sums(stream)->restart(window->count, pending, stream);
    sums_->loss_scale = fixed_scale(guard);
  }
  if (sums_) sums_->micro_batches = window ? window->micro_batches : 0;
}

}  // namespace shardstep
