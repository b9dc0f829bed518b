// The sums and the slope of a token's logits, for the head and for the loss of given logits.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/decay.hpp"
#include "kernels/vocab.hpp"

namespace shardstep {

// A logit less the peak, made finite where its exponential is zero anyway.
SHARDSTEP_INLINE float bounded(float below_peak) { return below_peak < -128 ? -128 : below_peak; }

// From a product's result, with its bias, to a logit.
struct LogitMap {
  float scale;  // 1 / temperature.
  float cap;    // Zero if there is none.
  float inverse_cap;

  SHARDSTEP_INLINE float capped(float scaled) const { return cap * tanhf(scaled * inverse_cap); }
  // The cap's derivative, where it gave this logit.
  SHARDSTEP_INLINE float steepness(float logit) const {
    const float part = logit * inverse_cap;
    return part * part < 1 ? 1 - part * part : 0;
  }
};

// Of some of a token's logits.
struct LogitSums {
  float peak = kLowestPeak;
  float exponentials = 0;  // Of the logits less the peak.
  float moment = 0;        // The same, each times its exponent. Only for the entropy.
  float total = 0;         // Of the logits. Only for smoothing.
  float target = 0;        // Its logit, if it is among them.

  SHARDSTEP_INLINE void raise_peak(float higher) {
    const float shrink = decay(peak - higher);
    moment = (moment + exponentials * bounded(peak - higher)) * shrink;
    exponentials *= shrink;
    peak = higher;
  }

  SHARDSTEP_INLINE void merge(LogitSums other) {
    const float higher = other.peak > peak ? other.peak : peak;
    raise_peak(higher);
    other.raise_peak(higher);
    exponentials += other.exponentials;
    moment += other.moment;
    total += other.total;
    target += other.target;
  }

  // The cross entropy, once these are the sums over a whole vocabulary of that size.
  SHARDSTEP_INLINE double loss(double smoothing, std::int64_t size) const {
    const double plain = log(double{exponentials}) + (1 - smoothing) * (double{peak} - target);
    return smoothing > 0 ? plain + smoothing * (peak - total / static_cast<double>(size)) : plain;
  }
};

// A token's gradient by its logits.
struct LogitSlope {
  float peak = -kLowestPeak;  // With the zeros below, that of a token that is ignored.
  float scale = 0;
  float tilt = 0;
  float everywhere = 0;
  float at_target = 0;

  // In any column but the target's, and without a cap.
  SHARDSTEP_INLINE float plain(float logit) const {
    return decay(logit - peak) * (scale - tilt * bounded(logit - peak)) - everywhere;
  }
  SHARDSTEP_INLINE float at(float logit, bool is_target, const LogitMap& map) const {
    const float slope = plain(logit) - (is_target ? at_target : 0);
    return map.cap != 0 ? slope * map.steepness(logit) : slope;
  }
};

}  // namespace shardstep
