// What the ranks combine before the guard decides.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/norms.hpp"
#include "kernels/spikes.hpp"

namespace shardstep {

// What a rank has of a tensor's gradient. See Handling::stand_in.
enum class Presence : std::uint8_t { kAbsent, kStandIn, kOwn };

// The options that are compared among the ranks: a group's three kinds, and then the guard's.
enum class Drift : std::uint8_t { kRate, kDecay, kOther, kGuard };
inline constexpr int kGroupDrifts = 3;

// Where one tensor of the catalog has its words in ReducedStats.
struct StatRow {
  std::int32_t row = -1;  // In this rank's tables, if it is there.
  // A tensor in pieces has a sum for each copy. This rank adds to `copy`, and to every
  // `holders`-th after it. One that is whole on several ranks has no copies here, but extremes.
  std::int32_t squares_at = 0;
  std::int32_t copies = 0;
  std::int32_t copy = -1;
  std::int32_t holders = 1;
  std::int32_t options_at = -1;  // Its first pair, if other ranks share it.
  float inverse_limit = 0;       // As in RuleRow.
  bool needs_all = false;        // If only some ranks have a gradient, the step is a mismatch.
};

// One array. The first `sums` words are doubles, which are summed over the ranks. The rest are
// combined by their maximum, as integers, since a maximum of floats may drop a NaN. None is
// negative, so a rank with nothing to say writes 0.
struct ReducedStats {
  // A value v comes with kMirror - v, whose maximum gives the least v. Here it is an infinity.
  static constexpr std::int64_t kMirror = std::int64_t{0x7FF} << 52U;
  // The first pairs are the window's count and the guard's options.
  static constexpr int kSkipWord = 1;  // Among those that are told.
  static constexpr int kCountPair = 0;
  static constexpr int kGuardPair = 1;

  std::int64_t* data = nullptr;
  const StatRow* rows = nullptr;
  std::int64_t tensors = 0;
  std::int64_t sums = 0;
  std::int64_t extremes = 0;  // Three for each: a pair of squares, and whether a rank lacks it.
  std::int64_t pairs = 0;

  // The bits of a float.
  SHARDSTEP_INLINE std::int64_t& peak(std::int64_t i) const { return data[sums + i]; }
  SHARDSTEP_INLINE std::int64_t& present(std::int64_t i) const { return data[sums + tensors + i]; }
  SHARDSTEP_INLINE std::int64_t* squares(std::int64_t i) const {
    return data + rows[i].squares_at + (rows[i].copies > 0 ? 0 : sums + 2 * tensors);
  }
  // The host knows the rest: whether it has any gradient, whether to skip, and the pairs.
  SHARDSTEP_INLINE std::int64_t told_at() const { return sums + 2 * tensors + extremes; }
  SHARDSTEP_INLINE std::int64_t told() const { return 2 + 2 * pairs; }
  SHARDSTEP_INLINE std::int64_t size() const { return told_at() + told(); }
  SHARDSTEP_INLINE bool any_gradient() const { return data[told_at()] != 0; }
  SHARDSTEP_INLINE bool skip_requested() const { return data[told_at() + kSkipWord] != 0; }
  SHARDSTEP_INLINE std::int64_t* pair(std::int64_t i) const { return data + told_at() + 2 + 2 * i; }
  SHARDSTEP_INLINE bool differs(std::int64_t i) const { return pair(i)[0] > kMirror - pair(i)[1]; }

  struct Range {
    double least;
    double most;
  };

  // Of a tensor's squares, over its copies.
  SHARDSTEP_INLINE Range range(std::int64_t i) const {
    const std::int64_t* words = squares(i);
    Range found{cast_bits<double>(words[0]), cast_bits<double>(words[0])};
    if (rows[i].copies == 0) found.least = cast_bits<double>(kMirror - words[1]);
    for (int copy = 1; copy < rows[i].copies; ++copy) {
      const auto value = cast_bits<double>(words[copy]);
      found = {fmin(found.least, value), fmax(found.most, value)};
    }
    return found;
  }

  SHARDSTEP_INLINE Magnitude magnitude(std::int64_t i) const {
    return {range(i).most, float_of(static_cast<std::uint32_t>(peak(i)))};
  }

  SHARDSTEP_INLINE bool lopsided(std::int64_t i) const {
    return rows[i].copies == 0 && present(i) != 0 && squares(i)[2] != 0;
  }

  // Whether the norms of a tensor's copies differ by over 1%.
  SHARDSTEP_INLINE bool copies_differ(std::int64_t i) const {
    const Range found = range(i);
    return is_finite(found.most) && found.least * (1.01 * 1.01) < found.most;
  }

  // A bit for each Drift.
  SHARDSTEP_INLINE std::uint8_t drifts(std::int64_t i) const {
    unsigned bits = differs(kGuardPair) ? 1U << static_cast<unsigned>(Drift::kGuard) : 0U;
    for (unsigned kind = 0; rows[i].options_at >= 0 && kind < kGroupDrifts; ++kind)
      bits |= differs(std::int64_t{rows[i].options_at} + kind) ? 1U << kind : 0U;
    return static_cast<std::uint8_t>(bits);
  }
};

struct PackStatsArgs {
  ReducedStats reduced;
  const Magnitude* magnitudes;  // By row, as is the next.
  const Presence* presence;
  const std::int64_t* told;
  const std::int64_t* count;   // Of the open window, if any.
  const std::uint8_t* skip;    // The caller's flag, if any.
  const NormHistory* history;  // If there is a test for spikes.

  SHARDSTEP_INLINE std::int64_t items() const { return reduced.tensors + reduced.told(); }
};

SHARDSTEP_INLINE void pack_tensor_stats(const PackStatsArgs& args, std::int64_t i) {
  const StatRow& row = args.reduced.rows[i];
  const Magnitude own = row.row >= 0 ? args.magnitudes[row.row] : Magnitude{};
  const Presence presence = row.row >= 0 ? args.presence[row.row] : Presence::kAbsent;
  const bool finite = is_finite(own.squares);
  const std::int64_t bits = finite ? cast_bits<std::int64_t>(own.squares) : ReducedStats::kMirror;
  args.reduced.peak(i) = finite ? bits_of(own.peak) : 0;
  args.reduced.present(i) = presence == Presence::kOwn ? 1 : 0;
  std::int64_t* words = args.reduced.squares(i);
  for (int copy = 0; copy < row.copies; ++copy)
    words[copy] = copy % row.holders == row.copy ? bits : 0;
  if (row.copies > 0) return;
  words[0] = bits;
  words[1] = row.copy >= 0 ? ReducedStats::kMirror - bits : 0;
  words[2] = row.needs_all && presence == Presence::kAbsent ? 1 : 0;
}

SHARDSTEP_INLINE void pack_stat(const PackStatsArgs& args, std::int64_t item) {
  if (item < args.reduced.tensors) return pack_tensor_stats(args, item);
  const std::int64_t told = item - args.reduced.tensors;
  std::int64_t& word = args.reduced.data[args.reduced.told_at() + told];
  word = args.told[told];
  if (told == ReducedStats::kSkipWord && args.skip != nullptr && *args.skip != 0) word = 1;
  // No window is 0, and a count that was negative is 1.
  const std::int64_t count = args.count == nullptr ? 0
                             : *args.count < 0     ? 1
                                                   : *args.count % (ReducedStats::kMirror / 2) + 2;
  if (&word == args.reduced.pair(ReducedStats::kCountPair)) word = count;
  if (&word == args.reduced.pair(ReducedStats::kCountPair) + 1)
    word = ReducedStats::kMirror - count;
  const std::int64_t side = &word - args.reduced.pair(ReducedStats::kGuardPair);
  if (args.history == nullptr || side < 0 || side > 1) return;
  const std::uint64_t both = args.history->digest() + args.told[told - side];
  word = static_cast<std::int64_t>(both % ReducedStats::kMirror);
  if (side == 1) word = ReducedStats::kMirror - word;
}

}  // namespace shardstep
