#include "shardstep/optimizer.hpp"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "optimizer/engine.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

std::vector<Group> with_rules(std::string_view call, Engine& engine,
                              const std::vector<Rule>& rules) {
  std::vector<Group> groups = engine.params().groups();
  for (std::int64_t group = 0; group < std::ssize(groups); ++group) {
    check_same_format({call, group}, groups[group].rule, rules[group]);
    groups[group].rule = rules[group];
  }
  return groups;
}

std::vector<std::optional<TensorView>> listed(std::string_view call, const ParamTable& params,
                                              const NamedGradients& gradients) {
  std::vector<std::optional<TensorView>> places(params.listings());
  for (const auto& [name, gradient] : gradients) {
    std::optional<TensorView>& place = places[params.listing_of(call, name)];
    if (place)
      throw ValueError(cat(call, ": got two gradients of ", quote(name), ", expected one"));
    place = gradient;
  }
  return places;
}

const Param& trained_param(std::string_view call, Engine& engine, const std::string& name) {
  const Param& param = engine.params().find(call, name);
  if (param.row == Param::kNoRow)
    throw ValueError(cat(call, ": ", quote(name), " is frozen, and has no pending sums"));
  return param;
}

Counters counters_of(Engine& engine) {
  engine.queue().drain();
  engine.wait();
  return engine.guard_state().read();
}

void set_counters(Engine& engine, const Counters& counters, Stream stream) {
  engine.queue().drain();
  engine.land_gradients(stream);
  engine.forget_measures();
  engine.guard_state().write(counters, stream);
}

// Negative if a count from the device was.
Window window_of(Engine& engine) {
  engine.wait();
  return {engine.gradients().sums()->read_count(), engine.gradients().micro_batches()};
}

void check_counts(const SkipCounts& counts) {
  if (counts.total < 0 || counts.bad_in_a_row < 0) {
    throw ValueError(cat("skip counts are ", counts.total, " and ", counts.bad_in_a_row,
                         ", expected numbers that are not negative"));
  }
}

void check_scale(const DynamicScale& given) {
  const auto [scale, good_steps] = given;
  if (scale >= 1 && scale <= kLargestScale && good_steps >= 0 && good_steps < kStepsToDouble)
    return;
  throw ValueError(cat("the dynamic scale is ", scale, " after ", good_steps,
                       " good steps, expected 1 to 2^126 after fewer than ", kStepsToDouble));
}

void check_norms(const std::vector<double>& norms) {
  const auto sound = [](double norm) { return is_finite(norm) && norm > 0; };
  if (std::ssize(norms) <= NormHistory::kLength && std::ranges::all_of(norms, sound)) return;
  throw ValueError(
      cat("expected at most ", NormHistory::kLength, " recent norms, all positive and finite"));
}

void print_warning(const std::string& message) { std::fprintf(stderr, "%s\n", message.c_str()); }

}  // namespace

Optimizer::Optimizer(std::vector<Group> groups, const GuardOptions& guard, Stream stream,
                     const Ranks& ranks, Offload offload, detail::Lender lender)
    : guard_(guard), warn_(print_warning) {
  engine_ = Engine::make(
      {"Optimizer", std::move(groups), guard, ranks, stream, Memory(std::move(lender), offload)},
      nullptr);
  rules_ = engine_->params().rules();
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

Report Optimizer::step(Gradients gradients, const StepOptions& options) {
  check_guard("step", guard_);
  if (detail::fits(*this, rules_)) {
    engine_->check(rules_, guard_, gradients, options);
  } else {
    auto next = successor("step", with_rules("step", *engine_, rules_), options.stream);
    next->check(rules_, guard_, gradients, options);
    next->prepare(options.stream);
    adopt(std::move(next));
  }

  const auto outcome = engine_->launch(guard_, options);
  Report report = last_report_.emplace(outcome);
  if (guard_.nonfinite == NonFinite::kError && report.reason() != Reason::kSpike) {
    if (const auto complaint = outcome->complaint()) throw NonFiniteError("step: " + *complaint);
  }
  deliver_warnings();
  return report;
}

Report Optimizer::step(const NamedGradients& gradients, const StepOptions& options) {
  return step(listed("step", engine_->params(), gradients), options);
}

void Optimizer::accumulate(Gradients gradients, const Count& count, Stream stream) {
  check_guard("accumulate", guard_);
  // Rules cannot change their structure under an open window, so they do it before it opens.
  refit("accumulate", stream);
  engine_->accumulate(gradients, count, guard_, stream);
}

void Optimizer::accumulate(const NamedGradients& gradients, const Count& count, Stream stream) {
  accumulate(listed("accumulate", engine_->params(), gradients), count, stream);
}

bool Optimizer::window_open() const { return engine_->gradients().micro_batches() > 0; }

std::optional<Window> Optimizer::window() const {
  if (!window_open()) return std::nullopt;
  const auto [count, micro_batches] = window_of(*engine_);
  return Window{std::max<std::int64_t>(count, 0), micro_batches};
}

void Optimizer::rebind(std::vector<Tensor> weights, Stream stream) {
  const std::size_t expected = engine_->params().listings();
  if (weights.size() != expected) {
    throw ValueError(cat("rebind: got ", weights.size(), " weights, expected ", expected));
  }
  std::vector<Group> groups = engine_->params().groups();
  auto weight = weights.begin();
  for (Group& group : groups) {
    for (Parameter& parameter : group.parameters) {
      const ErrorLabel label{"rebind", "weight", &parameter.name};
      check_shape(label, weight->view(), parameter.weight.shape());
      check_device(label, weight->view(), parameter.weight.device());
      check_dtype(label, weight->dtype(), {parameter.weight.dtype()});
      parameter.weight = std::move(*weight++);
    }
  }
  if (!engine_->rebind(groups)) adopt(successor("rebind", std::move(groups), stream));
}

void Optimizer::regroup(std::vector<Group> groups, Stream stream) {
  adopt(successor("Optimizer", std::move(groups), stream));
  rules_ = engine_->params().rules();
}

std::unique_ptr<Engine> Optimizer::successor(std::string_view call, std::vector<Group> groups,
                                             Stream stream) {
  return Engine::make({.call = call,
                       .groups = std::move(groups),
                       .guard = guard_,
                       .ranks = engine_->ranks(),
                       .stream = stream,
                       .memory = engine_->memory(),
                       .expected = std::exchange(change_expected_, false)},
                      engine_.get());
}

void Optimizer::refit(std::string_view call, Stream stream) {
  if (change_expected_ || !detail::fits(*this, rules_))
    adopt(successor(call, with_rules(call, *engine_, rules_), stream));
}

void Optimizer::adopt(std::unique_ptr<Engine> engine) {
  engine_->queue().drain();
  for (std::string& warning : engine_->queue().take_warnings())
    warnings_.push_back(std::move(warning));
  if (engine_->captured()) in_graphs_.push_back(std::move(engine_));
  engine_ = std::move(engine);
}

Engine& detail::engine_of(const Optimizer& optimizer) { return *optimizer.engine_; }

ParamTable& detail::params_of(const Optimizer& optimizer) { return engine_of(optimizer).params(); }

void detail::wait(const Optimizer& optimizer) { engine_of(optimizer).wait(); }

std::optional<Tensor> detail::send_gradient(Optimizer& optimizer, const Outgoing& outgoing,
                                            Stream stream) {
  return engine_of(optimizer).send_gradient(outgoing, optimizer.guard(), stream);
}

void detail::land_gradients(Optimizer& optimizer, Stream stream) {
  engine_of(optimizer).land_gradients(stream);
}

void detail::forget_measures(Optimizer& optimizer) { engine_of(optimizer).forget_measures(); }

bool detail::fits(const Optimizer& optimizer, const std::vector<Rule>& rules) {
  return std::ranges::equal(rules, params_of(optimizer).rules(), same_structure);
}

bool detail::in_graph(const Optimizer& optimizer) { return engine_of(optimizer).captured(); }

Progress detail::counters(Optimizer& optimizer) {
  return {.skips = optimizer.skip_counts(),
          .scale = optimizer.dynamic_scale(),
          .recent_norms = engine_of(optimizer).guard_state().read_norms()};
}

bool detail::is_defined(const Optimizer& optimizer) {
  return engine_of(optimizer).guard_state().defined;
}

void detail::check_progress(std::string_view call, const GuardOptions& guard,
                            const Progress& progress) {
  if (progress.window ? progress.window->micro_batches < 1 : !progress.pending.empty())
    throw ValueError(
        cat(call, ": expected a window of one or more micro-batches, or nothing pending"));
  check_counts(progress.skips);
  check_scale(progress.scale);
  check_norms(progress.recent_norms);
  check_guard(call, guard);
}

void detail::expect_change(Optimizer& optimizer) { optimizer.change_expected_ = true; }

void detail::rehearse(std::vector<Group> groups, const GuardOptions& guard, Stream stream,
                      const Ranks& ranks) {
  plan_step({.call = "Optimizer",
             .groups = std::move(groups),
             .guard = guard,
             .ranks = ranks,
             .stream = stream,
             .rehearsal = true},
            nullptr, false);
}

const State& Optimizer::state(const std::string& name) const {
  return engine_->params().find("state", name).state;
}

std::pair<std::int64_t, std::int64_t> Optimizer::interval(const std::string& name) const {
  const Interval held = engine_->params().find("interval", name).interval;
  return {held.start, held.stop};
}

SkipCounts Optimizer::skip_counts() {
  const SkipCounts counts = counters_of(*engine_).skips;
  deliver_warnings();
  return counts;
}

void Optimizer::set_skip_counts(const SkipCounts& counts, Stream stream) {
  check_counts(counts);
  set_counters(*engine_, {dynamic_scale(), counts}, stream);
}

DynamicScale Optimizer::dynamic_scale() { return counters_of(*engine_).scale; }

void Optimizer::set_dynamic_scale(const DynamicScale& scale, Stream stream) {
  check_scale(scale);
  set_counters(*engine_, {scale, counters_of(*engine_).skips}, stream);
}

Tensor Optimizer::dynamic_scale_view() const { return engine_->scale_view(); }

void Optimizer::refresh(Stream stream) { refit("Optimizer", stream); }

void Optimizer::check_options() const {
  check_guard("Optimizer", guard_);
  engine_->check_rules("Optimizer", rules_);
}

std::vector<std::string> Optimizer::trained() const { return engine_->params().names(); }

Progress Optimizer::progress() {
  Progress progress = detail::counters(*this);
  if (!engine_->guard_state().defined) throw Error(std::string(kUndefined));
  if (!window_open()) return progress;
  progress.window = window_of(*engine_);
  for (const Param& param : engine_->params().trained()) {
    if (engine_->gradients().sums()->presence(param.row) == Presence::kOwn)
      progress.pending.push_back(param.name);
  }
  return progress;
}

Tensor Optimizer::pending(const std::string& name, Stream stream) {
  return engine_->pending(trained_param("pending", *engine_, name), stream);
}

void Optimizer::resume(std::vector<Rule> rules, const GuardOptions& guard, const Progress& progress,
                       Stream stream) {
  const bool expected = std::exchange(change_expected_, false);
  if (rules.size() != rules_.size())
    throw ValueError(cat("resume: got ", rules.size(), " rules, expected ", rules_.size()));
  detail::check_progress("resume", guard, progress);
  std::unique_ptr<Engine> next;
  if (expected || !detail::fits(*this, rules)) {
    next = Engine::make({.call = "resume",
                         .groups = with_rules("resume", *engine_, rules),
                         .guard = guard,
                         .ranks = engine_->ranks(),
                         .stream = stream,
                         .memory = engine_->memory(),
                         .drops_window = true,
                         .expected = expected},
                        engine_.get());
  }
  Engine& engine = next ? *next : *engine_;
  engine.check_rules("resume", rules);
  std::vector<bool> pending(engine.params().trained().size());
  for (const std::string& name : progress.pending)
    pending[trained_param("resume", engine, name).row] = true;

  engine.guard_state().last_step()->wait();
  engine.gradients().set_window(progress.window, pending, guard, stream);
  if (next) adopt(std::move(next));
  set_counters(*engine_, {progress.scale, progress.skips}, stream);
  engine_->guard_state().write_norms(progress.recent_norms, stream);
  rules_ = std::move(rules);
  guard_ = guard;
  last_report_.reset();
  set_defined(true);
}

void Optimizer::set_defined(bool defined) { engine_->guard_state().defined = defined; }

void Optimizer::on_warning(std::function<void(const std::string&)> handler) {
  warn_ = handler ? std::move(handler) : print_warning;
}

void Optimizer::deliver_warnings() {
  engine_->queue().poll();
  for (const std::string& warning : std::exchange(warnings_, {})) warn_(warning);
  for (const std::string& warning : engine_->queue().take_warnings()) warn_(warning);
}

}  // namespace shardstep
