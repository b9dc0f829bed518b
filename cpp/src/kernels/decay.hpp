// The exponential that the losses take of every logit.
#pragma once

#include <initializer_list>

#include "kernels/scalar.hpp"

namespace shardstep {

// Below any logit but finite, so that a logit of minus infinity adds zero to a sum and not NaN.
inline constexpr float kLowestPeak = -3.4028234663852886e38F;

// exp(x) for x <= 0, and zero below 1e-38. A GPU takes two instructions. The host is right to a
// unit in the last place, and vectorises, which the standard function does not.
SHARDSTEP_INLINE float decay(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504F));
  return result;
#else
  constexpr float kRounder = 0x1.8p23F;
  const float shifted = x * 1.44269504F + kRounder;
  const float twos = shifted - kRounder;
  const float r = (x - twos * 0.693359375F) + twos * 2.12194440e-4F;
  float series = 1.0F / 5040;
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = series * r + term;
  return x < -87 ? 0 : series * float_of((bits_of(shifted) + 127U) << 23U);
#endif
}

}  // namespace shardstep
