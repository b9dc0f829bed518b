// The order of work in a step and in an accumulation. Which collectives they make depends on the
// engine's structure alone.
#include <algorithm>
#include <limits>

#include "engine.hpp"
#include "shardstep/error.hpp"

namespace shardstep {

void Engine::check_call(std::string_view call, const GuardOptions& guard, Stream stream) const {
  if (backend_->capturing(stream)) {
    throw ValueError(
        cat(call, ": the stream is being captured, and the step cannot be part of a CUDA graph"));
  }
  if (micro_batches() > 0 && guard.loss_scale != sums_->loss_scale) {
    throw ValueError(cat(call, ": loss_scale is ", guard.loss_scale,
                         ", expected the open window's ", sums_->loss_scale));
  }
  if (ranks_.comm) ranks_.comm->check_reach(call, ranks_.comm->device());
  if (ranks_.replicas) ranks_.replicas->check_reach(call, ranks_.replicas->device());
}

void Engine::check_rules(std::string_view call, const std::vector<Rule>& rules) {
  for (std::size_t group = 0; group < rules.size(); ++group) {
    rule_rows_[group] =
        row_of({call, static_cast<std::int64_t>(group)}, rules[group], lr_scales_[group]);
  }
}

void Engine::check(const std::vector<Rule>& rules, const GuardOptions& guard, Gradients gradients,
                   Stream stream) {
  check_rules("step", rules);
  roster_.match("step", gradients, gradients_);
  for (std::size_t i = 0; micro_batches() > 0 && i < gradients_.size(); ++i) {
    if (gradients_[i] == nullptr) continue;
    throw ValueError(cat("step: got a gradient of ", quote(roster_.entries()[i].name),
                         " while a window is open, expected it to go through accumulate"));
  }
  check_call("step", guard, stream);
  muon_.prepare();
}

const StepQueue::Slot& Engine::begin(Stream stream) {
  if (!last_stream_) claim_tensors();
  // Steps share their tables and scratch. The per-thread stream has one handle on every thread, so
  // only the default stream is known to be the same again.
  if (last_stream_ != Stream{} || stream != Stream{}) last_step_->order_before(stream);
  last_stream_ = stream;
  return queue_.acquire();
}

void Engine::end_without_step(Stream stream) {
  last_step_->record(stream);
  queue_.abandon(stream);
}

void Engine::confirm(const StepOptions& options) const {
  roster_.check_apart_from(gradients_);
  if (options.confirm) options.confirm();
}

Unscale Engine::stage_gradients(const GuardOptions& guard, Staging& staging, Stream stream) {
  const View absent = consensus_ ? consensus_->zeros() : View{};
  Unscale unscale{check_loss_scale("step", guard.loss_scale)};
  if (micro_batches() > 0) {
    unscale.count = sums_->total_count();
  } else if (zero_ && ranks_.comm) {
    tables_.set_gradients(gradients_);
    tables_.flush_gradients(staging);
    sums_->add(tables_.tables().gradients, gradients_, true, zero_.get(), stream);
    unscale.factor = static_cast<float>(1 / guard.loss_scale / ranks_.comm->world_size());
  } else {
    for (std::size_t i = 0; i < present_.size(); ++i) present_[i] = gradients_[i] != nullptr;
    tables_.set_gradients(gradients_, absent);
    return unscale;
  }
  for (std::size_t i = 0; i < present_.size(); ++i) {
    present_[i] = sums_->present(i);
    // Sums hold zeros where nothing was added, and under ZeRO another rank may have.
    tables_.set_gradient(i, present_[i] || consensus_ ? sums_->view(i) : View{});
  }
  return unscale;
}

std::shared_ptr<Report::Outcome> Engine::launch(const GuardOptions& guard,
                                                const StepOptions& options) {
  const Stream stream = options.stream;
  // Once other ranks are involved, a step cannot be called off.
  if (consensus_) confirm(options);
  const StepQueue::Slot& slot = begin(stream);
  Staging staging(*backend_, slot.staging, stream);
  const Tables tables = tables_.tables();
  const Unscale unscale = stage_gradients(guard, staging, stream);
  tables_.flush_gradients(staging);
  norms_.measure(tables.gradients, unscale, stream);
  try {
    if (!consensus_) confirm(options);
  } catch (...) {
    end_without_step(stream);
    throw;
  }

  tables_.set_rules(rule_rows_);
  tables_.flush_rest(staging);
  Reason known = Reason::kNone;
  Ballot ballot;
  if (consensus_) {
    ballot = consensus_->combine({norms_.totals().data(), present_, unscale.count, options.skip},
                                 staging, stream);
  } else if (options.skip || std::find(present_.begin(), present_.end(), true) == present_.end()) {
    known = options.skip ? Reason::kRequested : Reason::kEmpty;
  }
  backend_->guard(
      {.tensor_count = std::ssize(states_),
       .magnitudes = norms_.totals().data(),
       .gradients = tables.gradients,
       .tensors = tables.tensors,
       .rules = tables_.rules(),
       .known = known,
       .max_norm = guard.max_grad_norm.value_or(std::numeric_limits<double>::infinity()),
       .unscale = unscale,
       .ballot = ballot,
       .counts = device_counts_.data(),
       .updates = tables_.updates(),
       .decision = slot.decision,
       .findings = slot.findings},
      stream);
  if (known == Reason::kNone) {
    backend_->adamw({adamw_chunks_.all(), tables}, stream);
    muon_.run(tables, stream);
  }
  if (zero_) zero_->gather(tables_.whole_weights(), stream);
  if (sums_) sums_->micro_batches = 0;

  last_step_->record(stream);
  last_outcome_ = queue_.submit(guard.nonfinite == NonFinite::kSkip, ranks_, stream);
  return last_outcome_;
}

void Engine::accumulate(Gradients gradients, const Count& count, const GuardOptions& guard,
                        Stream stream) {
  roster_.match("accumulate", gradients, gradients_);
  check_count(count, roster_.device());
  check_call("accumulate", guard, stream);
  need_sums(stream);

  Staging staging(*backend_, begin(stream).staging, stream);
  const bool first = sums_->micro_batches == 0;
  tables_.set_gradients(gradients_);
  tables_.flush_gradients(staging);
  sums_->add(tables_.tables().gradients, gradients_, first, zero_.get(), stream);
  sums_->add_count(count, first, zero_ && ranks_.comm ? &*ranks_.comm : nullptr, stream);
  ++sums_->micro_batches;
  sums_->loss_scale = guard.loss_scale;
  end_without_step(stream);
}

}  // namespace shardstep
