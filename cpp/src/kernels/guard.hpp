// The guard's decision. A back end tallies every tensor, calls decide once, then settles each
// tensor.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "kernels/norms.hpp"
#include "kernels/reduced_stats.hpp"
#include "kernels/spikes.hpp"
#include "kernels/tables.hpp"
#include "shardstep/guard.hpp"

namespace shardstep {

// An option whose value may lie on the device, where the host cannot check it.
struct Scheduled {
  double given = 0;
  const float* narrow = nullptr;
  const double* wide = nullptr;

  SHARDSTEP_INLINE bool on_device() const { return narrow != nullptr || wide != nullptr; }
  SHARDSTEP_INLINE double value() const {
    if (narrow != nullptr) return *narrow;
    return wide != nullptr ? *wide : given;
  }
  bool operator==(const Scheduled&) const = default;
};

// A group's options: the part of Update that the host knows, and what completes it.
struct RuleRow {
  Update update{};
  Scheduled lr{};
  Scheduled weight_decay{};
  Scheduled momentum{};  // On the device, it stands in for update.first.
  double lr_gain = 1;    // The most that the rule multiplies lr by.
  // A rule that counts steps has its moments' bias corrected for these.
  double beta1 = 0;
  double beta2 = 0;
  bool maximize = false;
  // One over the least gradient that its state could not hold, which skips the step. 0 for none.
  float inverse_limit = 0;

  SHARDSTEP_INLINE bool is_sound() const {
    const double rate = lr.value();
    const double decay = weight_decay.value();
    const double beta = momentum.value();
    return rate >= 0 && decay >= 0 && decay <= FLT_MAX && beta >= 0 && beta < 1 &&
           rate * fmax(fmax(1.0, decay), lr_gain) <= FLT_MAX;
  }
  bool operator==(const RuleRow&) const = default;
};

inline constexpr std::int32_t kStepsToDouble = 2000;
inline constexpr float kLargestScale = 0x1p126F;

// What the guard carries from step to step.
struct Counters {
  DynamicScale scale{};
  SkipCounts skips{};
};

struct alignas(16) Decision {
  Reason reason;
  bool routine;  // A skip that the dynamic scale answers by halving.
  bool made;     // False in memory that no step has written.
  float unscale;
  double norm;
  double clip;  // What the limit asks for, even on a skip.
  SkipCounts counts;
};

struct alignas(16) Finding {
  double norm;
  bool offends;
  bool present;  // Whether any rank has a gradient.
  bool copies_differ = false;
  std::uint8_t drifts = 0;  // As in ReducedStats.
};

// What a rank tells its peers (StepOptions::peers). Each word is combined by its maximum, and
// floats that are not negative order as their bits do.
struct Vote {
  std::int64_t urgency;  // 0 to step. Among the foregone skips, an earlier Reason is more urgent.
  std::int64_t squares;
  std::int64_t peak;
  std::int64_t count;  // Of the open window, and -1 without one.
  std::int64_t negated_count;
};

struct DecideArgs {
  std::int64_t tensor_count;
  const Magnitude* magnitudes;
  const View* gradients;
  const TensorRow* tensors;
  const RuleRow* rules;
  std::int64_t rules_to_check;  // None, unless some option lies on the device.
  Reason known;                 // A skip that the host has already seen, or kNone.
  const std::uint8_t* skip;     // The caller's flag, if any.
  double max_norm;
  SpikeTest spikes;
  Unscale unscale;
  // If it has data, it stands in for `magnitudes` and tells which gradients there are. The tensors
  // are then the catalog's, of which this rank has rows for some.
  ReducedStats reduced;
  Counters* counters;
  Update* updates;
  // In host memory.
  Counters* shown;
  Decision* decision;
  Finding* findings;
  // With peers the guard runs twice. The first run only fills `own_vote`.
  Vote* own_vote = nullptr;
  const Vote* all_votes = nullptr;
};

// A tensor's share of the decision: its norm, and its peak as a share of its rule's limit.
SHARDSTEP_INLINE Magnitude tally(const DecideArgs& args, std::int64_t tensor) {
  const bool reduced = args.reduced.data != nullptr;
  const Magnitude own = reduced ? args.reduced.magnitude(tensor) : args.magnitudes[tensor];
  const float inverse_limit = reduced ? args.reduced.rows[tensor].inverse_limit
                                      : args.rules[args.tensors[tensor].group].inverse_limit;
  return {own.squares, inverse_limit > 0 ? own.peak * inverse_limit : 0.0F};
}

// Whether only some of the ranks that have the whole tensor have its gradient.
SHARDSTEP_INLINE bool is_lopsided(const DecideArgs& args, std::int64_t tensor) {
  return args.reduced.data != nullptr && args.reduced.lopsided(tensor);
}

SHARDSTEP_INLINE bool overflows(float share, double clip) {
  return Factor::of(clip).times(share) >= 1;
}

// The skip, if any, that does not depend on the gradients' values.
SHARDSTEP_INLINE Reason foregone(const DecideArgs& args, bool lopsided) {
  if (args.skip != nullptr && *args.skip != 0) return Reason::kRequested;
  if (args.known != Reason::kNone) return args.known;
  if (args.reduced.data != nullptr && args.reduced.skip_requested()) return Reason::kRequested;
  if (lopsided || (args.reduced.data != nullptr && args.reduced.differs(ReducedStats::kCountPair)))
    return Reason::kMismatch;
  const bool none = args.reduced.data != nullptr && !args.reduced.any_gradient();
  return none || args.unscale.empty() ? Reason::kEmpty : Reason::kNone;
}

SHARDSTEP_INLINE Vote vote(const DecideArgs& args, const Magnitude& total, bool lopsided) {
  const auto reason = static_cast<std::int64_t>(foregone(args, lopsided));
  const bool finite = is_finite(total.squares);
  const std::int64_t count = args.unscale.count == nullptr ? -1
                             : *args.unscale.count < 0     ? 0
                                                           : *args.unscale.count;
  return {reason == 0 ? 0 : static_cast<std::int64_t>(Reason::kNonFinite) - reason,
          finite ? cast_bits<std::int64_t>(total.squares) : ReducedStats::kMirror,
          finite ? bits_of(total.peak) : 0, count, -count};
}

SHARDSTEP_INLINE Reason foregone(const Vote& all) {
  const auto reason = static_cast<Reason>(
      all.urgency == 0 ? 0 : static_cast<std::int64_t>(Reason::kNonFinite) - all.urgency);
  const bool counts_differ = all.count != -all.negated_count;
  return counts_differ && reason != Reason::kRequested ? Reason::kMismatch : reason;
}

SHARDSTEP_INLINE Reason judge_values(const DecideArgs& args, const Magnitude& total, double clip) {
  if (!is_finite(total.squares)) return Reason::kNonFinite;
  for (std::int64_t rule = 0; rule < args.rules_to_check; ++rule) {
    if (!args.rules[rule].is_sound()) return Reason::kNonFinite;
  }
  return overflows(total.peak, clip) ? Reason::kOverflow : Reason::kNone;
}

SHARDSTEP_INLINE DynamicScale next_scale(DynamicScale now, const Decision& decision) {
  if (decision.routine) return {fmaxf(now.scale / 2, 1.0F), 0};
  if (decision.reason != Reason::kNone) return {now.scale, 0};
  if (now.good_steps + 1 < kStepsToDouble) return {now.scale, now.good_steps + 1};
  return {fminf(now.scale * 2, kLargestScale), 0};
}

// `recent` is the spike test's history, or a copy of it that is quicker to read.
SHARDSTEP_INLINE Decision decide(const DecideArgs& args, Magnitude total, bool lopsided,
                                 const NormHistory& recent) {
  const Vote* all = args.all_votes;
  if (all != nullptr)
    total = {cast_bits<double>(all->squares), float_of(static_cast<std::uint32_t>(all->peak))};
  const Reason skip = all != nullptr ? foregone(*all) : foregone(args, lopsided);
  Counters counters = *args.counters;
  Decision decision{skip, false, true, args.unscale.value(), sqrt(total.squares), 1.0, {}};
  if (decision.norm + 1e-6 > args.max_norm) decision.clip = args.max_norm / (decision.norm + 1e-6);

  std::int64_t& bad_in_a_row = counters.skips.bad_in_a_row;
  if (decision.reason == Reason::kNone) {
    decision.reason = judge_values(args, total, decision.clip);
    // Ranks with other options or other norms would decide otherwise.
    const bool alike =
        args.reduced.data == nullptr || !args.reduced.differs(ReducedStats::kGuardPair);
    if (args.spikes.enter_and_judge(decision.norm, recent, alike) &&
        decision.reason == Reason::kNone)
      decision.reason = Reason::kSpike;
    if (args.unscale.dynamic_scale != nullptr && decision.reason != Reason::kSpike) {
      decision.routine = !is_finite(total.squares) && counters.scale.scale > 1;
      counters.scale = next_scale(counters.scale, decision);
    }
    if (!decision.routine) bad_in_a_row = decision.reason != Reason::kNone ? bad_in_a_row + 1 : 0;
  }
  if (decision.reason == Reason::kMismatch) ++bad_in_a_row;
  if (decision.reason != Reason::kNone) ++counters.skips.total;

  decision.counts = counters.skips;
  *args.counters = counters;
  *args.shown = counters;
  *args.decision = decision;
  return decision;
}

// Reports on one tensor, counts its step and completes its Update.
SHARDSTEP_INLINE void settle(const DecideArgs& args, const Decision& decision,
                             std::int64_t tensor) {
  const Magnitude own = tally(args, tensor);
  const bool offends = (decision.reason == Reason::kNonFinite && !is_finite(own.squares)) ||
                       (decision.reason == Reason::kOverflow && overflows(own.peak, decision.clip));
  const ReducedStats& reduced = args.reduced;
  const bool shared = reduced.data != nullptr;
  const bool present =
      shared ? reduced.present(tensor) != 0 : args.gradients[tensor].data != nullptr;
  args.findings[tensor] = {sqrt(own.squares), offends, present,
                           shared && reduced.copies_differ(tensor),
                           shared ? reduced.drifts(tensor) : std::uint8_t{0}};

  const std::int64_t index = shared ? reduced.rows[tensor].row : tensor;
  if (index < 0) return;
  const TensorRow& row = args.tensors[index];
  const RuleRow& rule = args.rules[row.group];
  Update update = rule.update;
  update.active = decision.reason == Reason::kNone && present;
  update.clip = Factor::of(decision.clip);
  update.gradient_norm = static_cast<float>(sqrt(own.squares) * decision.clip);
  update.unscale = decision.unscale * (rule.maximize ? -1.0F : 1.0F);
  double rate = rule.lr.value();
  update.decay = static_cast<float>(1 - rate * rule.weight_decay.value());
  if (rule.momentum.on_device()) update.first = Average::of(rule.momentum.value());
  if (update.active && row.step != nullptr) {
    const double step = *row.step += 1;
    update.noise_key = noise_key(row.seed, static_cast<std::int64_t>(step));
    rate /= 1 - pow(rule.beta1, step);
    update.correction = static_cast<float>(1 / sqrt(1 - pow(rule.beta2, step)));
  }
  update.rate = static_cast<float>(rate);
  args.updates[index] = update;
}

}  // namespace shardstep
