// The order of work in a step and in an accumulation. Which collectives they make depends on the
// engine's structure alone.
#include "optimizer/engine.hpp"
#include "shardstep/error.hpp"

namespace shardstep {

void Engine::check_usable(std::string_view call) const {
  if (const auto& comm = ranks().comm) comm->check_reach(call, comm->device());
  if (guard_state().defined) return;
  if (ranks().comm) throw CommunicationError(cat(call, ": ", kUndefined));
  throw Error(cat(call, ": ", kUndefined));
}

void Engine::take_scheduled(const char* key, Scheduled RuleRow::* option,
                            std::span<const std::optional<TensorView>> values) {
  if (!values.empty() && values.size() != rule_rows_.size()) {
    throw ValueError(cat("step: got ", values.size(), " ",
                         option == &RuleRow::lr ? "rates" : cat("values of ", key),
                         ", expected none or ", rule_rows_.size()));
  }
  for (std::size_t group = 0; group < values.size(); ++group) {
    const std::optional<TensorView>& value = values[group];
    if (!value) continue;
    const std::string role = cat("group ", group, ": ", key);
    const ErrorLabel label{"step", role};
    if (option == &RuleRow::momentum && !has_rate(params().rules()[group], key))
      throw ValueError(cat(label, " is given, but the group's rule has none"));
    check_one_element(label, *value);
    check_device(label, *value, params().device());
    check_dtype(label, value->dtype, {kFloat32, kFloat64});
    Scheduled& own = rule_rows_[group].*option;
    if (value->dtype == kFloat32) own.narrow = static_cast<const float*>(value->data);
    if (value->dtype == kFloat64) own.wide = static_cast<const double*>(value->data);
  }
}

void Engine::check_rules(std::string_view call, const std::vector<Rule>& rules) {
  for (std::size_t group = 0; group < rules.size(); ++group) {
    rule_rows_[group] =
        row_of({call, static_cast<std::int64_t>(group)}, rules[group], plan_.lr_gains[group]);
  }
}

void Engine::check(const std::vector<Rule>& rules, const GuardOptions& guard, Gradients gradients,
                   const StepOptions& options) {
  capturing_ = backend_->capturing(options.stream);
  const auto refuse_if = [&](bool found, std::string_view obstacle) {
    if (capturing_ && found)
      throw ValueError(cat("step: a CUDA graph cannot capture a step with ", obstacle));
  };
  refuse_if(ranks().comm || options.peers, "a communicator");
  refuse_if(memory().offloads(), "offload");
  refuse_if(gradients_.micro_batches() > 0, "an open window");
  refuse_if(guard.nonfinite == NonFinite::kError, "nonfinite='error', which waits for the device");
  check_rules("step", rules);
  take_scheduled("lr", &RuleRow::lr, options.rates);
  take_scheduled("weight_decay", &RuleRow::weight_decay, options.weight_decays);
  take_scheduled("momentum", &RuleRow::momentum, options.momenta);
  if (ranks().comm && guard.track_norms != plan_.tracks_norms) {
    throw ValueError(
        "step: track_norms has changed, but on several ranks it is fixed; "
        "give it to the constructor");
  }
  if (options.skip_if) {
    const ErrorLabel label{"step", "skip"};
    check_one_element(label, *options.skip_if);
    check_device(label, *options.skip_if, params().device());
    check_dtype(label, options.skip_if->dtype, {parse_dtype("bool")});
  }
  gradients_.take("step", gradients, guard);
  gradients_.refuse_beside_window();
  check_usable("step");
}

void Engine::prepare(Stream stream) {
  for (const auto& [name, updater] : updaters_) updater->prepare(stream);
  conveyor_.prepare(stream);
}

void Engine::finish() {
  for (const auto& [name, updater] : updaters_) updater->finish();
  conveyor_.finish();
}

const StepQueue::Slot& Engine::begin(Stream stream) {
  if (!last_stream_) claim_tensors();
  // Steps share their tables and scratch. The per-thread stream has one handle on every thread, so
  // only the default stream is known to be the same again. A replay may have run on any.
  if (last_stream_ != Stream{} || stream != Stream{} || guard_state().in_graphs)
    last_step()->order_before(stream);
  last_stream_ = stream;
  land_gradients(stream);
  return queue_.acquire();
}

void Engine::end_without_step(Stream stream) {
  conveyor_.land(stream);
  last_step()->record(stream);
  queue_.release(stream);
}

void Engine::get_ready(const StepOptions& options) {
  prepare(options.stream);
  gradients_.check_apart_from_weights();
  if (options.confirm) options.confirm();
}

// gloo ends the process when its ranks' messages differ. Asking first would make the host wait for
// a GPU, so it is only done where the host waits anyway.
void Engine::check_same_call(std::string_view call, Stream stream) const {
  const std::optional<Communicator>& comm = ranks().comm;
  if (comm && !comm->device().is_cuda() && (ranks().zero || !plan_.params.device().is_cuda()))
    Handshake(*comm, call, stream).agree(replanning(false));
}

bool Engine::zero_rates(const StepOptions& options) const {
  const auto still = [&](const Param& param) { return rule_rows_[param.group].lr.given == 0; };
  // Another rank's parameters may have a rate.
  return options.rates.empty() && plan_.catalog->entries.size() == plan_.params.trained().size() &&
         std::ranges::all_of(plan_.params.trained(), still);
}

void Engine::update(const StepContext& step) {
  const Stream stream = step.options.stream;
  Tables tables = step.tables.tables();
  if (step.guard.track_norms) tables.tracking = tracker_.begin(stream);
  conveyor_.begin(stream);
  for (const auto& [name, updater] : updaters_) {
    const Phase phase(name.c_str());
    updater->run(tables, conveyor_, stream);
  }
  conveyor_.land(stream);
  if (!step.guard.track_norms) return;
  const auto own = [](Presence each) { return each == Presence::kOwn; };
  const Chunks idle = std::ranges::all_of(gradients_.presence(), own) ? Chunks{} : guard_.chunks();
  tracker_.end(tables, idle, step.slot.changes, stream);
}

void Engine::run(const StepContext& step) {
  Unscale unscale = gradients_.stage(step, guard_.absent());
  guard_.measure(step, unscale);
  if (can_call_off()) get_ready(step.options);
  step.tables.set_rules(rule_rows_);
  if (guard_.decide(step, unscale, gradients_.presence())) update(step);
  gradients_.end_step(step);
  guard_state().defined = true;
}

std::shared_ptr<Report::Outcome> Engine::launch(const GuardOptions& guard,
                                                const StepOptions& options) {
  const Phase phase("shardstep: step");
  const std::unique_ptr<Engine, void (*)(Engine*)> at_exit(this,
                                                           [](Engine* self) { self->finish(); });
  if (!can_call_off()) get_ready(options);
  if (capturing_) return capture(guard, options);
  const Stream stream = options.stream;
  check_same_call("step", stream);
  const StepQueue::Slot& slot = begin(stream);
  Staging staging(*backend_, slot.staging, stream);
  try {
    run({guard, options, tables_, slot, staging, false});
  } catch (...) {
    end_without_step(stream);
    throw;
  }
  last_step()->record(stream);
  return queue_.submit({guard.nonfinite == NonFinite::kSkip, zero_rates(options),
                        ranks().comm.has_value(), guard.track_norms},
                       {ranks().comm, options.peers}, stream);
}

std::shared_ptr<Report::Outcome> Engine::capture(const GuardOptions& guard,
                                                 const StepOptions& options) {
  const Stream stream = options.stream;
  claim_tensors();
  last_step()->order_before(stream);
  guard_state().in_graphs = true;
  auto& [tables, queue] = captures_.emplace_back(Capture{
      {*backend_, params()}, {*backend_, params().names(), tables_.staging_bytes(), watches_}});
  // Every replay fills the tables again, from the slot's memory.
  const StepQueue::Slot& slot = queue.acquire();
  Staging staging(*backend_, slot.staging, stream);
  run({guard, options, tables, slot, staging, true});
  last_step()->record_in_replays(stream);
  return queue.hand_to_graph(last_step(), guard.track_norms);
}

void Engine::accumulate(Gradients gradients, const Count& count, const GuardOptions& guard,
                        Stream stream) {
  const Phase phase("shardstep: accumulate");
  if (backend_->capturing(stream)) throw ValueError("accumulate: a CUDA graph cannot capture it");
  gradients_.take("accumulate", gradients, guard);
  check_count(count, params().device());
  check_usable("accumulate");
  if (ranks().zero) check_same_call("accumulate", stream);
  gradients_.sums(stream);
  Staging staging(*backend_, begin(stream).staging, stream);
  // The first overwrites nothing that counts.
  guard_state().defined = gradients_.micro_batches() == 0;
  try {
    gradients_.accumulate(tables_, staging, count, guard, stream);
  } catch (...) {
    end_without_step(stream);
    throw;
  }
  guard_state().defined = true;
  end_without_step(stream);
}

}  // namespace shardstep
