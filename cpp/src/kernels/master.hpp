// 16-bit weights are updated as float32 masters. A Master joins a stored weight with the extra
// state kept beside it, and splits the result again. The weight always wins: one that the user has
// overwritten is honoured to half a unit in its last place.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/noise.hpp"

namespace shardstep {

template <class W, int kBits = 32>
struct Master;

template <>
struct Master<float> {
  static constexpr bool kHasExtra = false;
  static constexpr bool kStochastic = false;
  using Weight = float;
  using Extra = float;

  SHARDSTEP_INLINE static float join(float weight, Extra /*extra*/) { return weight; }
  SHARDSTEP_INLINE static void split(float master, float& weight, Extra& /*extra*/,
                                     Noise /*noise*/) {
    weight = master;
  }
};

// The master is first rounded to `kBits`. The weight is its upper half, rounded to nearest with
// ties away from zero, and the extra is the signed distance from there to its bits.
template <int kBits>
struct Master<BFloat16, kBits> {
  static constexpr bool kHasExtra = kBits > 16;
  static constexpr bool kStochastic = kBits < 32;
  static constexpr unsigned kDropped = 32 - kBits;
  using Weight = BFloat16;
  using Extra = std::conditional_t<kBits == 32, std::int16_t, std::int8_t>;

  SHARDSTEP_INLINE static float join(BFloat16 weight, Extra remainder) {
    if constexpr (!kHasExtra) return widen(weight);
    const auto distance = static_cast<std::uint32_t>(std::int32_t{remainder}) << kDropped;
    const float joined = float_of(bits_of(widen(weight)) + distance);
    // A stale remainder would carry a zero or an infinity into the NaNs.
    return is_nan(joined) ? widen(weight) : joined;
  }

  SHARDSTEP_INLINE static void split(float master, BFloat16& weight, Extra& remainder,
                                     Noise noise) {
    const float value = is_nan(master) ? not_a_number() : master;
    std::uint32_t bits = bits_of(value);
    if constexpr (kStochastic) bits = dithered<kDropped>(value, noise.weight());
    weight.bits = upper_half(bits + (kHasExtra ? 0x8000U : 0U));
    if constexpr (kHasExtra) remainder = static_cast<Extra>(bits >> kDropped);
  }
};

// The extra is the whole master, dropped when it no longer rounds to the weight.
template <>
struct Master<Float16> {
  static constexpr bool kHasExtra = true;
  static constexpr bool kStochastic = false;
  using Weight = Float16;
  using Extra = float;

  SHARDSTEP_INLINE static float join(Float16 weight, Extra master) {
    const float stored = widen(weight);
    return narrow<Float16>(master).bits == weight.bits ? master : stored;
  }

  SHARDSTEP_INLINE static void split(float value, Float16& weight, Extra& master, Noise /*noise*/) {
    weight = narrow<Float16>(value);
    master = value;
  }
};

}  // namespace shardstep
