// The order of work in a step and in an accumulation. Which collectives they make depends on the
// engine's structure alone.
#include <algorithm>
#include <limits>

#include "base/phase.hpp"
#include "optimizer/engine.hpp"
#include "shardstep/error.hpp"

namespace shardstep {

void Engine::check_call(std::string_view call, const GuardOptions& guard) const {
  if (micro_batches() > 0 && fixed_scale(guard) != sums_->loss_scale) {
    throw ValueError(cat(call, ": loss_scale is ", scale_text(fixed_scale(guard)),
                         ", expected the open window's ", scale_text(sums_->loss_scale)));
  }
  if (ranks_.comm) ranks_.comm->check_reach(call, ranks_.comm->device());
  if (ranks_.replicas) ranks_.replicas->check_reach(call, ranks_.replicas->device());
  if (defined()) return;
  if (ranks_.comm) throw CommunicationError(cat(call, ": ", kUndefined));
  throw Error(cat(call, ": ", kUndefined));
}

void Engine::check_capture(const GuardOptions& guard) const {
  const auto refuse = [](std::string_view obstacle) {
    throw ValueError(cat("step: a CUDA graph cannot capture a step with ", obstacle));
  };
  if (ranks_.comm) refuse("a communicator");
  if (micro_batches() > 0) refuse("an open window");
  if (guard.nonfinite == NonFinite::kError) refuse("nonfinite='error', which waits for the device");
}

void Engine::take_rates(const StepOptions& options) {
  const auto& rates = options.rates;
  if (!rates.empty() && rates.size() != rule_rows_.size())
    throw ValueError(
        cat("step: got ", rates.size(), " rates, expected none or ", rule_rows_.size()));
  for (std::size_t group = 0; group < rates.size(); ++group) {
    const std::optional<TensorView>& rate = rates[group];
    if (!rate) continue;
    const std::string role = cat("group ", group, ": lr");
    const ErrorLabel label{"step", role};
    check_one_element(label, *rate);
    check_device(label, *rate, params_.device());
    if (rate->dtype == kFloat32) {
      rule_rows_[group].narrow_lr = static_cast<const float*>(rate->data);
    } else if (rate->dtype == kFloat64) {
      rule_rows_[group].wide_lr = static_cast<const double*>(rate->data);
    } else {
      throw TypeError(
          cat(label, " has dtype ", to_string(rate->dtype), ", expected float32 or float64"));
    }
  }
}

void Engine::check_rules(std::string_view call, const std::vector<Rule>& rules) {
  for (std::size_t group = 0; group < rules.size(); ++group) {
    rule_rows_[group] =
        row_of({call, static_cast<std::int64_t>(group)}, rules[group], lr_scales_[group]);
  }
}

void Engine::check(const std::vector<Rule>& rules, const GuardOptions& guard, Gradients gradients,
                   const StepOptions& options) {
  capturing_ = backend_->capturing(options.stream);
  if (capturing_) check_capture(guard);
  check_rules("step", rules);
  take_rates(options);
  params_.match("step", gradients, gradients_);
  for (std::size_t i = 0; micro_batches() > 0 && i < gradients_.size(); ++i) {
    if (gradients_[i] == nullptr) continue;
    throw ValueError(cat("step: got a gradient of ", quote(params_.entries()[i].name),
                         " while a window is open, expected it to go through accumulate"));
  }
  check_call("step", guard);
  muon_.prepare();
}

const StepQueue::Slot& Engine::begin(Stream stream) {
  if (!last_stream_) claim_tensors();
  // Steps share their tables and scratch. The per-thread stream has one handle on every thread, so
  // only the default stream is known to be the same again. A replay may have run on any.
  if (last_stream_ != Stream{} || stream != Stream{} || guard_state_->in_graphs)
    last_step_->order_before(stream);
  last_stream_ = stream;
  return queue_.acquire();
}

void Engine::end_without_step(Stream stream) {
  last_step_->record(stream);
  queue_.abandon(stream);
}

void Engine::confirm(const StepOptions& options) const {
  params_.check_apart_from(gradients_);
  if (options.confirm) options.confirm();
}

Unscale Engine::stage_gradients(StepTables& tables, const GuardOptions& guard, Staging& staging,
                                Stream stream) {
  const View absent = reducer_ ? reducer_->zeros() : View{};
  const double scale = fixed_scale(guard).value_or(1);
  Unscale unscale{check_loss_scale("step", scale)};
  if (guard.dynamic_scale) unscale.dynamic_scale = &guard_state_->on_device()->scale.scale;
  if (micro_batches() > 0) {
    unscale.count = sums_->total_count();
  } else if (zero_ && ranks_.comm) {
    const Phase phase("shardstep: reduce gradients");
    tables.set_gradients(gradients_);
    tables.flush_gradients(staging);
    sums_->add(tables.tables().gradients, gradients_, true, zero_.get(), stream);
    unscale.factor = static_cast<float>(1 / scale / ranks_.comm->world_size());
  } else {
    for (std::size_t i = 0; i < present_.size(); ++i) present_[i] = gradients_[i] != nullptr;
    tables.set_gradients(gradients_, absent);
    return unscale;
  }
  for (std::size_t i = 0; i < present_.size(); ++i) {
    present_[i] = sums_->present(i);
    // Sums hold zeros where nothing was added, and under ZeRO another rank may have.
    tables.set_gradient(i, present_[i] || reducer_ ? sums_->view(i) : View{});
  }
  return unscale;
}

Unscale Engine::measure(StepTables& tables, const GuardOptions& guard, Staging& staging,
                        Stream stream) {
  const Unscale unscale = stage_gradients(tables, guard, staging, stream);
  const Phase phase("shardstep: measure");
  tables.flush_gradients(staging);
  norms_.measure(tables.tables().gradients, unscale, stream);
  return unscale;
}

bool Engine::decide(StepTables& tables, const StepQueue::Slot& slot, const GuardOptions& guard,
                    const StepOptions& options, Unscale unscale, Staging& staging) {
  const Phase phase("shardstep: guard");
  tables.set_rules(rule_rows_);
  tables.flush_rest(staging);
  Reason known = Reason::kNone;
  ReducedStats reduced;
  if (reducer_) {
    reduced = reducer_->combine({norms_.totals().data(), present_, unscale.count, options.skip},
                                staging, options.stream);
  } else if (options.skip || std::find(present_.begin(), present_.end(), true) == present_.end()) {
    known = options.skip ? Reason::kRequested : Reason::kEmpty;
  }
  guard_state_->defined = capturing_;
  backend_->guard(
      {.tensor_count = std::ssize(states_),
       .magnitudes = norms_.totals().data(),
       .gradients = tables.tables().gradients,
       .tensors = tables.tables().tensors,
       .rules = tables.rules(),
       .rules_to_check = std::ssize(options.rates),
       .known = known,
       .max_norm = guard.max_grad_norm.value_or(std::numeric_limits<double>::infinity()),
       .unscale = unscale,
       .reduced = reduced,
       .counters = guard_state_->on_device(),
       .updates = tables.updates(),
       .shown = guard_state_->shown(),
       .decision = slot.decision,
       .findings = slot.findings},
      options.stream);
  return known == Reason::kNone;
}

void Engine::update(const Tables& tables, Stream stream) {
  {
    const Phase phase("shardstep: AdamW");
    backend_->adamw({adamw_chunks_.all(), tables}, stream);
  }
  const Phase phase("shardstep: Muon");
  muon_.run(tables, stream);
}

std::shared_ptr<Report::Outcome> Engine::launch(const GuardOptions& guard,
                                                const StepOptions& options) {
  const Phase whole("shardstep: step");
  // Once other ranks or a graph are involved, a step cannot be called off.
  if (reducer_ || capturing_) confirm(options);
  if (capturing_) return capture(guard, options);

  const Stream stream = options.stream;
  const StepQueue::Slot& slot = begin(stream);
  Staging staging(*backend_, slot.staging, stream);
  try {
    const Unscale unscale = measure(tables_, guard, staging, stream);
    if (!reducer_) confirm(options);
    if (decide(tables_, slot, guard, options, unscale, staging)) update(tables_.tables(), stream);
    if (zero_) {
      const Phase phase("shardstep: gather weights");
      zero_->gather(tables_.whole_weights(), stream);
    }
  } catch (...) {
    end_without_step(stream);
    throw;
  }
  if (sums_) sums_->micro_batches = 0;
  guard_state_->defined = true;

  last_step_->record(stream);
  return queue_.submit(guard.nonfinite == NonFinite::kSkip, ranks_, stream);
}

std::shared_ptr<Report::Outcome> Engine::capture(const GuardOptions& guard,
                                                 const StepOptions& options) {
  const Stream stream = options.stream;
  claim_tensors();
  last_step_->order_before(stream);
  guard_state_->in_graphs = true;
  auto& [tables, queue] =
      captures_.emplace_back(Capture{{*backend_, params_, states_, groups_.size()},
                                     {*backend_, params_.names(), tables_.staging_bytes()}});
  // Every replay fills the tables again, from the slot's memory.
  const StepQueue::Slot& slot = queue.acquire();
  Staging staging(*backend_, slot.staging, stream);
  const Unscale unscale = measure(tables, guard, staging, stream);
  if (decide(tables, slot, guard, options, unscale, staging)) update(tables.tables(), stream);
  last_step_->record_in_replays(stream);
  return queue.hand_to_graph(last_step_);
}

void Engine::accumulate(Gradients gradients, const Count& count, const GuardOptions& guard,
                        Stream stream) {
  const Phase phase("shardstep: accumulate");
  if (backend_->capturing(stream)) throw ValueError("accumulate: a CUDA graph cannot capture it");
  params_.match("accumulate", gradients, gradients_);
  check_count(count, params_.device());
  check_call("accumulate", guard);
  need_sums(stream);

  Staging staging(*backend_, begin(stream).staging, stream);
  const bool first = sums_->micro_batches == 0;
  tables_.set_gradients(gradients_);
  tables_.flush_gradients(staging);
  guard_state_->defined = first;  // The first overwrites nothing that counts.
  try {
    sums_->add(tables_.tables().gradients, gradients_, first, zero_.get(), stream);
    sums_->add_count(count, first, zero_ && ranks_.comm ? &*ranks_.comm : nullptr, stream);
  } catch (...) {
    end_without_step(stream);
    throw;
  }
  guard_state_->defined = true;
  ++sums_->micro_batches;
  sums_->loss_scale = fixed_scale(guard);
  end_without_step(stream);
}

}  // namespace shardstep
