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
// take a subnormal argument as zero. Exact ones would keep packed moments from the speed of memory.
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
  using Math = ExactMath;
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
    return {static_cast<std::uint16_t>(bits >> 16U)};
  }
};

// A mean m and a mean square v in 16 bits. From the top: the sign of m, v as an unsigned float with
// 7 + 3 bits, and |m| / sqrt(v) as one with 3 + 2 bits and subnormals.
struct PackedMoments {
  using Stored = std::uint16_t;
  using Math = QuickMath;
  static constexpr bool kStochastic = true;
  static constexpr int kMostArrays = 1;
  static constexpr float kGradientLimit = 60000;
  static constexpr float kLeastSquare = 0x1p-96F;
  static constexpr float kLargestSquare = 0x1.Ep31F;
  static constexpr float kLargestRatio = 14;

  // v is never taken for less than kLeastSquare, so that no m is left over a v of zero.
  SHARDSTEP_INLINE static Moments decode(Stored code, Stored /*unused*/ = 0, Stored /*unused*/ = 0,
                                         int /*kept*/ = 2) {
    const std::uint32_t bits = code;
    const float square =
        float_of(((bits & 0x7FE0U) << (kSquareDropped - kRatioBits)) + bits_of(kLeastSquare));
    const float folded = float_of(((bits & 0x1FU) << kRatioDropped) + bits_of(kFold));
    const float mean =
        Math::smaller(folded, Math::line(2, folded, -2 * kFold)) * Math::root(square);
    return {float_of(bits_of(mean) | (bits << 16U & ~kMagnitudeBits)), square, 0, 2};
  }

  // The ratio is taken to v as it is stored, which leaves m without bias.
  SHARDSTEP_INLINE static Stored code_of(const Moments& moments, std::uint32_t first_noise,
                                         std::uint32_t second_noise) {
    const std::uint32_t square =
        dithered<kSquareDropped>(Math::larger(moments.second, kLeastSquare), second_noise) &
        ~0U << kSquareDropped;
    const float ratio =
        Math::smaller(Math::over_root(fabsf(moments.first), float_of(square)), kLargestRatio);
    const float folded = Math::larger(ratio, Math::line(0.5F, ratio, kFold));
    const auto joined = [](std::uint32_t high, std::uint32_t low) {
      return (high >> (kSquareDropped - kRatioBits)) + (low >> kRatioDropped);
    };
    const std::uint32_t size = joined(square, dithered<kRatioDropped>(folded, first_noise)) -
                               joined(bits_of(kLeastSquare), bits_of(kFold));
    return static_cast<Stored>(size | (bits_of(moments.first) >> 16U & 0x8000U));
  }

  SHARDSTEP_INLINE static void encode(const Moments& moments, Noise noise, Stored& code,
                                      Stored& /*unused*/, Stored& /*unused*/) {
    code = code_of(moments, noise.first(), noise.second());
  }

 private:
  static constexpr unsigned kRatioBits = 5;
  static constexpr unsigned kSquareDropped = 20;  // Of float32's 23 bits of mantissa.
  static constexpr unsigned kRatioDropped = 21;
  // The subnormal ratios, from 0 to twice this, are folded into the octave that begins here.
  static constexpr float kFold = 0x1p-4F;
};

}  // namespace shardstep
