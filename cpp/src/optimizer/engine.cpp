#include "optimizer/engine.hpp"

#include <algorithm>

#include "optimizer/state.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

bool same_structure(const Rule& a, const Rule& b) {
  if (a.index() != b.index()) return false;
  if (const auto* adamw = std::get_if<AdamW>(&a))
    return adamw->amsgrad == std::get<AdamW>(b).amsgrad;
  if (const auto* muon = std::get_if<Muon>(&a)) return same_structure(*muon, std::get<Muon>(b));
  return true;
}

// Each entry's own elements, counted from zero; none for an entry that `wanted` turns down.
template <class Predicate>
std::vector<Interval> local_intervals(const ParamTable& params, Predicate wanted) {
  std::vector<Interval> intervals;
  for (const Entry& entry : params.entries())
    intervals.push_back({0, wanted(entry) ? entry.interval.size() : 0});
  return intervals;
}

}  // namespace

std::unique_ptr<Engine> Engine::make(Request request, const Engine* previous) {
  const std::string_view call = request.call;
  const Stream stream = request.stream;
  if (previous != nullptr) {
    if (previous->backend_->capturing(stream)) {
      throw ValueError(cat(call,
                           ": the parameters, their rules or their state have changed, "
                           "expected a step outside the CUDA graph before its capture"));
    }
    previous->last_step_->order_before(stream);
  }
  const bool window_open =
      previous != nullptr && previous->micro_batches() > 0 && !request.drops_window;
  StepPlan plan = plan_step(std::move(request),
                            previous != nullptr ? &previous->agreement_ : nullptr, window_open);
  const std::optional<Communicator> comm = plan.ranks.comm;
  const bool fresh = plan.agreement.fresh;
  const auto build = [&] {
    auto engine = std::make_unique<Engine>(call, std::move(plan), previous, stream);
    if (fresh) {
      engine->start_zero(stream);
    } else {
      engine->zero_ = previous->zero_;
      engine->sums_ = previous->sums_;
    }
    return engine;
  };
  if (!comm || !fresh) return build();

  const Handshake handshake(*comm, call, stream);
  auto engine = handshake.attempt([&] {
    auto built = build();
    // What would otherwise wait for the first step may fail on one rank alone.
    built->muon_.prepare();
    return built;
  });
  handshake.agree({});
  return engine;
}

void Engine::start_zero(Stream stream) {
  if (!ranks_.comm || !ranks_.zero) return;
  std::vector<std::int64_t> widths;
  for (const Entry& entry : params_.entries()) widths.push_back(entry.weight.dtype().bytes());
  zero_ = std::make_shared<Zero>(params_.device(), *ranks_.comm, agreement_.partition,
                                 std::move(widths), stream);
  sums_ = std::make_shared<GradAccumulator>(params_, zero_.get(), stream);
}

Engine::Engine(std::string_view call, StepPlan&& plan, const Engine* previous, Stream stream)
    : groups_(std::move(plan.groups)),
      params_(std::move(plan.params)),
      ranks_(std::move(plan.ranks)),
      agreement_(std::move(plan.agreement)),
      lr_scales_(std::move(plan.lr_scales)),
      backend_(&backend_for(params_.device())),
      states_(make_states(call, groups_, params_, stream)),
      tables_(*backend_, params_, states_, groups_.size()),
      norms_(*backend_, local_intervals(params_, [](const Entry&) { return true; }), stream),
      adamw_chunks_(
          *backend_,
          local_intervals(params_,
                          [&](const Entry& entry) {
                            return std::holds_alternative<AdamW>(groups_[entry.group].rule);
                          }),
          stream),
      muon_(params_.device(), plan.matrix_sets, stream, ranks_.comm, agreement_.partition),
      reducer_(ranks_.comm ? std::make_unique<GuardReducer>(params_, ranks_, stream) : nullptr),
      guard_state_(guard_state_after(previous, stream)),
      last_step_(guard_state_->last_step()),
      queue_(*backend_, params_.names(),
             tables_.staging_bytes() + (reducer_ ? reducer_->staging_bytes() : 0)),
      rule_rows_(groups_.size()),
      present_(states_.size()) {
  // states_ has what is still needed, and the rest is to be freed.
  for (Group& group : groups_) {
    for (Parameter& parameter : group.parameters) parameter.state.clear();
  }
}

std::shared_ptr<GuardState> Engine::guard_state_after(const Engine* previous, Stream stream) const {
  if (previous != nullptr && previous->backend_ == backend_) return previous->guard_state_;
  auto state = std::make_shared<GuardState>(
      *backend_, previous != nullptr ? previous->guard_state_->read() : Counters{}, stream);
  state->defined = previous == nullptr || previous->defined();
  return state;
}

Engine::~Engine() {
  try {
    last_step_->wait();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // A device that has failed has also stopped.
  }
}

std::vector<Group> Engine::snapshot() const {
  std::vector<Group> groups = groups_;
  std::size_t listing = 0;
  for (Group& group : groups) {
    for (Parameter& parameter : group.parameters) {
      const std::size_t entry = params_.entry_of()[listing];
      if (entry != ParamTable::kNoEntry && params_.entries()[entry].listing == listing) {
        const Interval held = params_.entries()[entry].interval;
        parameter.state = states_[entry];
        parameter.state_interval = {held.start, held.stop};
      }
      ++listing;
    }
  }
  return groups;
}

bool Engine::fits(const std::vector<Rule>& rules) const {
  return std::ranges::equal(rules, groups_, [](const Rule& rule, const Group& group) {
    return same_structure(rule, group.rule);
  });
}

bool Engine::rebind(const std::vector<Group>& groups) {
  ParamTable params("rebind", groups);
  if (params.entry_of() != params_.entry_of()) return false;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    for (std::size_t i = 0; i < groups[group].parameters.size(); ++i) {
      Tensor& weight = groups_[group].parameters[i].weight;
      // The old weight's memory may go with this handle, and a step may still be writing it.
      if (weight.storage_->owner) last_step_->wait();
      weight = groups[group].parameters[i].weight;
    }
  }
  if (zero_ && ranks_.comm) params.shard_state(agreement_.partition, ranks_.comm->rank());
  params_ = std::move(params);
  tables_.set_weights(params_);
  claim_tensors();
  return true;
}

void Engine::claim_tensors() {
  for (const Entry& entry : params_.entries()) entry.weight.storage_->last_write = last_step_;
  for (const State& state : states_) {
    for (const auto& [key, tensor] : state) tensor.storage_->last_write = last_step_;
  }
}

void Engine::need_sums(Stream stream) {
  if (!sums_) sums_ = std::make_shared<GradAccumulator>(params_, nullptr, stream);
}

std::int64_t Engine::window_count() const {
  last_step_->wait();
  check_health(ranks_);
  return sums_->read_count();
}

Tensor Engine::pending(std::size_t entry, Stream stream) {
  need_sums(stream);
  const Shape shape{params_.entries()[entry].interval.size()};
  Tensor sums({sums_->view(entry).data, kFloat32, params_.device(), shape}, sums_);
  sums.storage_->last_write = last_step_;
  return sums;
}

void Engine::set_window(const std::optional<Window>& window, std::vector<bool> pending,
                        const GuardOptions& guard, Stream stream) {
  last_step_->wait();
  if (window) {
    need_sums(stream);
    // Under ZeRO the total is the sum of the ranks' own counts, so one of them takes it all.
    sums_->restart(window->count, !zero_ || !ranks_.comm || ranks_.comm->rank() == 0,
                   std::move(pending), stream);
    sums_->loss_scale = fixed_scale(guard);
  }
  if (sums_) sums_->micro_batches = window ? window->micro_batches : 0;
}

Counters Engine::counters() {
  queue_.drain();
  const Counters counters = guard_state_->read();
  check_health(ranks_);
  return counters;
}

void Engine::set_counters(const Counters& counters, Stream stream) {
  queue_.drain();
  guard_state_->write(counters, stream);
}

Tensor Engine::scale_view() const {
  Tensor view({&guard_state_->on_device()->scale.scale, kFloat32, params_.device(), {}},
              guard_state_);
  view.storage_->last_write = last_step_;
  return view;
}

}  // namespace shardstep
