// The random bits of stochastic rounding. They are a function of a parameter's name, its step count
// and an element's logical index, so every layout draws the same ones.
#pragma once

#include <cstdint>
#include <string_view>

#include "kernels/scalar.hpp"

namespace shardstep {

inline constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15U;

// SplitMix64's finaliser (Steele, Lea and Flood, 2014).
SHARDSTEP_INLINE std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ x >> 30U) * 0xBF58476D1CE4E5B9U;
  x = (x ^ x >> 27U) * 0x94D049BB133111EBU;
  return x ^ x >> 31U;
}

inline std::uint64_t seed_of(std::string_view name) {
  std::uint64_t seed = 0;
  for (const unsigned char byte : name) seed = scramble(seed + kGoldenRatio + byte);
  return seed;
}

// One tensor's, for one step.
SHARDSTEP_INLINE std::uint64_t noise_key(std::uint64_t seed, std::int64_t step) {
  return scramble(seed + static_cast<std::uint64_t>(step) * kGoldenRatio);
}

// One element's. Each field that is rounded takes the upper bits of a word of its own.
//
// A kernel at the speed of memory can spare few instructions. So four elements share one hash,
// which starts a congruential generator, and each takes three words from that. The multiplier does
// well in the spectral test (Steele and Vigna, 2022). All of it repeats after 2^34 elements.
struct Noise {
  std::uint32_t state;

  // Of the element whose index is four times `quad`.
  SHARDSTEP_INLINE static Noise of_quad(std::uint64_t key, std::uint32_t quad) {
    std::uint32_t x = quad * 0x9E3779B9U + static_cast<std::uint32_t>(key >> 32U);
    x = (x ^ x >> 16U ^ static_cast<std::uint32_t>(key)) * 0x21F0AAADU;
    return {(x ^ x >> 15U) * 0x735A2D97U};
  }

  SHARDSTEP_INLINE static Noise at(std::uint64_t key, std::int64_t index) {
    const auto lane = static_cast<std::uint32_t>(index);
    Noise noise = of_quad(key, static_cast<std::uint32_t>(static_cast<std::uint64_t>(index) >> 2U));
    noise = {(lane & 1U) != 0 ? noise.next().state : noise.state};
    return {(lane & 2U) != 0 ? noise.next().next().state : noise.state};
  }

  SHARDSTEP_INLINE std::uint32_t weight() const { return state; }
  SHARDSTEP_INLINE std::uint32_t first() const { return weight() * kMultiplier; }
  SHARDSTEP_INLINE std::uint32_t second() const { return first() * kMultiplier; }
  // Of the next element in its quad.
  SHARDSTEP_INLINE Noise next() const { return {second() * kMultiplier}; }

  static constexpr std::uint32_t kMultiplier = 0x915F77F5;
};

// In place of a word of noise, it rounds to nearest.
inline constexpr std::uint32_t kHalfway = 0x80000000;

// The bits of `x`, which round it without bias once their lowest `kDropped` are cut off.
template <unsigned kDropped>
SHARDSTEP_INLINE std::uint32_t dithered(float x, std::uint32_t noise) {
  return bits_of(x) + (noise >> (32U - kDropped));
}

}  // namespace shardstep
