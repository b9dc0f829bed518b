// The formats of a rule's moments. Each turns an element's stored values into float32, and back.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/noise.hpp"

namespace shardstep {

inline constexpr int kMostMoments = 3;

// One element's moments, in the order that its rule lists them. Those after `kept` are not stored.
struct Moments {
  float first;
  float second;
  float third;
  int kept;
};

struct ExactMath {
  SHARDSTEP_INLINE static float root(float x) { return sqrtf(x); }
  SHARDSTEP_INLINE static float over_root(float a, float b) { return a / sqrtf(b); }
  // Zero if `b`, which is not negative, is.
  SHARDSTEP_INLINE static float quotient(float a, float b) {
    const float result = a / b;
    return b == 0 ? 0.0F : result;
  }
  SHARDSTEP_INLINE static float larger(float a, float b) { return a > b ? a : b; }
  SHARDSTEP_INLINE static float smaller(float a, float b) { return a < b ? a : b; }
  SHARDSTEP_INLINE static float line(float slope, float x, float start) {
    return slope * x + start;
  }
};

// On a GPU each of these is one instruction or two. Roots and quotients are off by up to 2^-22, and
// take a subnormal argument as zero. Exact ones would keep narrow moments from the speed of memory.
struct QuickMath : ExactMath {
#ifdef __CUDA_ARCH__
  SHARDSTEP_INLINE static float root(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  SHARDSTEP_INLINE static float over_root(float a, float b) {
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(b));
    return a * b;
  }
  SHARDSTEP_INLINE static float quotient(float a, float b) {
    float inverse = fmaxf(b, 0x1p-63F);  // No root of a normal float is less.
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(inverse));
    return a * inverse;
  }
  SHARDSTEP_INLINE static float larger(float a, float b) { return fmaxf(a, b); }
  SHARDSTEP_INLINE static float smaller(float a, float b) { return fminf(a, b); }
  SHARDSTEP_INLINE static float line(float slope, float x, float start) {
    return fmaf(slope, x, start);
  }
#endif
};

struct Float32Moments {
  using Stored = float;
  using Math = ExactMath;
  static constexpr bool kStochastic = false;
  static constexpr int kMostArrays = kMostMoments;
  static constexpr float kGradientLimit = 0x1p64F;  // From here on a square would not fit.

  SHARDSTEP_INLINE static Moments decode(float first, float second, float third, int kept) {
    return {first, second, third, kept};
  }
  SHARDSTEP_INLINE static void encode(const Moments& moments, Noise /*noise*/, float& first,
                                      float& second, float& third) {
    first = moments.first;
    second = moments.second;
    third = moments.third;
  }
};

struct BFloat16Moments {
  using Stored = BFloat16;
  using Math = QuickMath;
  static constexpr bool kStochastic = true;
  static constexpr int kMostArrays = 2;
  static constexpr float kGradientLimit = 1.8e19F;

  SHARDSTEP_INLINE static Moments decode(Stored first, Stored second, Stored /*third*/, int kept) {
    return {widen(first), widen(second), 0, kept};
  }
  SHARDSTEP_INLINE static void encode(const Moments& moments, Noise noise, Stored& first,
                                      Stored& second, Stored& /*third*/) {
    first = rounded(moments.first, noise.first());
    second = rounded(moments.second, noise.second());
  }

 private:
  // Noise would carry a GPU's NaN into a zero, and the largest floats into infinity.
  SHARDSTEP_INLINE static Stored rounded(float x, std::uint32_t noise) {
    const std::uint32_t bits = fabsf(x) < 0x1.FEp127F ? dithered<16>(x, noise) : bits_of(x);
    return {upper_half(bits)};
  }
};

// The positive floats that cut each octave into `kSteps` equal parts, numbered in rising order.
// Between two of them the bits of a float are linear in its value, so rounding has no bias.
template <std::uint32_t kSteps>
struct Ladder {
  SHARDSTEP_INLINE static constexpr std::uint32_t rung_of_power(int exponent) {
    return kSteps * static_cast<std::uint32_t>(127 + exponent);
  }
  // A GPU has the upper half of a product in one instruction. The CPU's forms give the same bits,
  // and vectorise.
  SHARDSTEP_INLINE static std::uint32_t rung(float x, std::uint32_t noise, std::uint32_t plus) {
    const std::uint32_t bits = bits_of(x);
#ifdef __CUDA_ARCH__
    const std::uint64_t added = std::uint64_t{plus} << 32U | noise;
    return static_cast<std::uint32_t>((std::uint64_t{bits} * (kSteps << 9U) + added) >> 32U);
#else
    return (bits >> 23U) * kSteps + (((bits & 0x7FFFFFU) * kSteps + (noise >> 9U)) >> 23U) + plus;
#endif
  }

  // Of a rung below 1024.
  SHARDSTEP_INLINE static float value(std::uint32_t rung) {
    constexpr auto kWidth = static_cast<std::uint32_t>((std::uint64_t{1} << 33U) / kSteps + 1);
#ifdef __CUDA_ARCH__
    return float_of(__umulhi(rung << 22U, kWidth));
#else
    return float_of(rung * (kWidth >> 10U) + (rung * (kWidth & 0x3FFU) >> 10U));
#endif
  }
};

// What the two parts of a packed code stand for. Each counts steps from its lowest value.
struct PackedScales {
  using Math = QuickMath;
  using Squares = Ladder<5>;
  using Ratios = Ladder<6>;

  // The ratios from 0 to twice this are evenly spaced, as if folded into the octave that it begins.
  static constexpr float kFold = 0x1p-4F;
  static constexpr std::uint32_t kFirstRatio = Ratios::rung_of_power(-4);
  static constexpr std::uint32_t kFirstSquare = Squares::rung_of_power(-102);
  static constexpr std::uint32_t kRatios = 48;

  struct alignas(8) Square {
    float value;
    float root;
  };

  SHARDSTEP_INLINE static Square square(std::uint32_t steps) {
    const float value = Squares::value(steps + kFirstSquare);
    return {value, Math::root(value)};
  }
  SHARDSTEP_INLINE static float over_root(float x, std::uint32_t steps) {
    return Math::over_root(x, Squares::value(steps + kFirstSquare));
  }
  SHARDSTEP_INLINE static float ratio(std::uint32_t steps) {
    const float folded = Ratios::value(steps + kFirstRatio);
    return Math::smaller(folded, Math::line(2, folded, -2 * kFold));
  }
};

// A mean m and a mean square v in 16 bits: the sign of m, and a number in which v counts 48 for
// each of its steps and |m| / sqrt(v) one. Whole bits for each would leave one of the two too
// coarse.
template <class Scales>
struct BasicPackedMoments {
  using Stored = std::uint16_t;
  using Math = QuickMath;
  static constexpr bool kStochastic = true;
  static constexpr int kMostArrays = 1;
  static constexpr float kGradientLimit = 1e5;
  static constexpr float kLeastSquare = 0x1p-102F;
  static constexpr float kLargestSquare = 0x1p34F;
  static constexpr float kLargestRatio = 14.6666F;

  // v is never taken for less than kLeastSquare, so that no m is left over a v of zero.
  SHARDSTEP_INLINE static Moments decode(Stored code, Stored /*unused*/ = 0, Stored /*unused*/ = 0,
                                         int /*kept*/ = 2) {
    const std::uint32_t number = code & 0x7FFFU;
    // The quotient by kRatios, for any number of 15 bits.
    const std::uint32_t steps = number * ((1U << 21U) / Scales::kRatios + 1) >> 21U;
    const auto [square, root] = Scales::square(steps);
    const float ratio = Scales::ratio(number - steps * Scales::kRatios);
    const std::uint32_t sign = as_upper_half(code) & ~kMagnitudeBits;
    return {float_of(bits_of(ratio * root) | sign), square, 0, 2};
  }

  // The ratio is taken to v as it is stored, which leaves m without bias.
  SHARDSTEP_INLINE static Stored code_of(const Moments& moments, std::uint32_t first_noise,
                                         std::uint32_t second_noise) {
    const std::uint32_t steps = Scales::Squares::rung(Math::larger(moments.second, kLeastSquare),
                                                      second_noise, -Scales::kFirstSquare);
    const float ratio =
        Math::smaller(Scales::over_root(fabsf(moments.first), steps), kLargestRatio);
    const float folded = Math::larger(ratio, Math::line(0.5F, ratio, Scales::kFold));
    const std::uint32_t number =
        Scales::Ratios::rung(folded, first_noise, steps * Scales::kRatios - Scales::kFirstRatio);
    return static_cast<Stored>(number | (bits_of(moments.first) >> 16U & 0x8000U));
  }

  SHARDSTEP_INLINE static void encode(const Moments& moments, Noise noise, Stored& code,
                                      Stored& /*unused*/, Stored& /*unused*/) {
    code = code_of(moments, noise.first(), noise.second());
  }
};

using PackedMoments = BasicPackedMoments<PackedScales>;

}  // namespace shardstep
