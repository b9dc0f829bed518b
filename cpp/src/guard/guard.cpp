#include "guard/guard.hpp"

#include "base/checks.hpp"

namespace shardstep {
namespace {

std::vector<Interval> local_intervals(const ParamTable& params) {
  std::vector<Interval> intervals;
  for (const Param& param : params.trained()) intervals.push_back({0, param.interval.size()});
  return intervals;
}

}  // namespace

Guard::Guard(const ParamTable& params, const Catalog& catalog, const Ranks& ranks,
             const Guard* previous, Stream stream)
    : device_(params.device()),
      backend_(&backend_for(device_)),
      norms_(*backend_, local_intervals(params), stream),
      vote_(*backend_, 1) {
  if (ranks.comm) reducer_.emplace(params, catalog, *ranks.comm, stream);
  if (previous != nullptr && previous->backend_ == backend_) {
    state_ = previous->state_;
    return;
  }
  state_ = std::make_shared<GuardState>(
      *backend_, previous != nullptr ? previous->state_->read() : Counters{}, stream);
  if (previous == nullptr) return;
  state_->defined = previous->state_->defined;
  state_->write_norms(previous->state_->read_norms(), stream);
}

void Guard::measure_ahead(std::size_t row, View gradient, void* home, const GuardOptions& guard,
                          Stream stream) {
  const Unscale unscale{check_loss_scale("backward", fixed_scale(guard).value_or(1)), nullptr,
                        dynamic_scale(guard)};
  norms_.measure(row, row + 1, {.unscale = unscale, .only = gradient}, stream);
  gradient.data = home;
  ahead_[row] = {gradient, unscale};
}

void Guard::measure(const StepContext& step, Unscale& unscale) {
  const Phase phase("shardstep: measure");
  const Stream stream = step.options.stream;
  unscale.dynamic_scale = dynamic_scale(step.guard);
  step.tables.flush_gradients(step.staging);
  const MeasureArgs args{.gradients = step.tables.tables().gradients, .unscale = unscale};
  std::size_t next = 0;
  for (const auto& [row, measured] : std::exchange(ahead_, {})) {
    if (measured != Measured{step.tables.gradient(row), unscale}) continue;
    norms_.measure(std::exchange(next, row + 1), row, args, stream);
  }
  norms_.measure(next, norms_.totals().size(), args, stream);
  norms_.fold(stream);
}

bool Guard::decide(const StepContext& step, Unscale unscale,
                   const std::vector<Presence>& presence) {
  const Phase phase("shardstep: guard");
  const auto& [guard, options, tables, slot, staging, captured] = step;
  tables.flush_rest(staging);
  Reason known = Reason::kNone;
  ReducedStats reduced;
  const auto* flag =
      static_cast<const std::uint8_t*>(options.skip_if ? options.skip_if->data : nullptr);
  const SpikeTest spikes = state_->spike_test(guard.spike_sigmas.value_or(0));
  if (reducer_) {
    reduced = reducer_->combine({norms_.totals().data(), presence, tables, guard, unscale.count,
                                 options.skip, flag, guard.spike_sigmas ? spikes.history : nullptr},
                                staging, options.stream);
  } else if (options.skip || std::ranges::find(presence, Presence::kOwn) == presence.end()) {
    known = options.skip ? Reason::kRequested : Reason::kEmpty;
  }
  DecideArgs args{
      .tensor_count = reducer_ ? reduced.tensors : std::ssize(presence),
      .magnitudes = norms_.totals().data(),
      .gradients = tables.tables().gradients,
      .tensors = tables.tables().tensors,
      .rules = tables.rules(),
      .rules_to_check = std::max({std::ssize(options.rates), std::ssize(options.weight_decays),
                                  std::ssize(options.momenta)}),
      .known = known,
      .skip = flag,
      .max_norm = guard.limit(),
      .spikes = spikes,
      .unscale = unscale,
      .reduced = reduced,
      .counters = state_->on_device(),
      .updates = tables.updates(),
      .shown = state_->shown(),
      .decision = slot.decision,
      .findings = slot.findings};
  if (options.peers) {
    args.own_vote = vote_.data();
    backend_->guard(args, options.stream);
    options.peers->all_reduce({vote_.data(), sizeof(Vote) / sizeof(std::int64_t), kInt64, device_},
                              Reduction::kMax, options.stream);
    args.all_votes = std::exchange(args.own_vote, nullptr);
  }
  state_->defined = captured;
  backend_->guard(args, options.stream);
  return known == Reason::kNone;
}

}  // namespace shardstep
