// The recent gradient norms, by which the guard tells a spike.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/scalar.hpp"

namespace shardstep {

struct NormHistory {
  static constexpr int kLength = 128;
  static constexpr int kFewest = 64;
  // A steady norm has next to no deviation, and every small rise would count.
  static constexpr double kLeastDeviation = 0.05;

  std::int64_t entered = 0;
  double ring[kLength]{};

  SHARDSTEP_INLINE int size() const {
    return entered < kLength ? static_cast<int>(entered) : kLength;
  }
  // The oldest first, so that sums do not depend on where a resumed ring began.
  SHARDSTEP_INLINE double at(int i) const {
    return ring[static_cast<unsigned>(entered - size() + i) % kLength];
  }
  SHARDSTEP_INLINE void enter(std::int64_t place, double norm) {
    ring[place % kLength] = norm;
    entered = place + 1;
  }

  // Enough to tell the ranks that have not loaded the same norms.
  SHARDSTEP_INLINE std::uint64_t digest() const {
    if (size() == 0) return 0;
    return cast_bits<std::uint64_t>(at(0)) * 3 + cast_bits<std::uint64_t>(at(size() - 1)) + size();
  }

  SHARDSTEP_INLINE double threshold(double sigmas) const {
    const int count = size();
    if (count < kFewest) return HUGE_VAL;
    double mean = 0;
    for (int i = 0; i < count; ++i) mean += at(i);
    mean /= count;
    double squares = 0;
    for (int i = 0; i < count; ++i) squares += (at(i) - mean) * (at(i) - mean);
    return mean + sigmas * fmax(sqrt(squares / (count - 1)), kLeastDeviation * mean);
  }
};

struct SpikeTest {
  double sigmas = 0;  // 0 for no test.
  NormHistory* history = nullptr;
  NormHistory* shown = nullptr;  // In host memory, which is only written.

  // A spike is entered as the threshold, so that it does not hide the next, and a lasting change is
  // soon accepted. Without `judges` the norm is only entered.
  SHARDSTEP_INLINE bool enter_and_judge(double norm, const NormHistory& recent, bool judges) const {
    if (sigmas == 0 || norm == 0 || !is_finite(norm)) return false;
    const double threshold = judges ? recent.threshold(sigmas) : HUGE_VAL;
    const std::int64_t place = recent.entered;
    history->enter(place, fmin(norm, threshold));
    shown->enter(place, fmin(norm, threshold));
    return norm > threshold;
  }
};

}  // namespace shardstep
