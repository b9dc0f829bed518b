// Folds values in a fixed number of lanes, so that the order is that of no instruction set.
#pragma once

#include <array>
#include <functional>

namespace shardstep::cpu {

template <class Fold>
float fold_lanes(const float* values, int count, float start, Fold fold) {
  constexpr int kLanes = 16;
  std::array<float, kLanes> lanes{};
  lanes.fill(start);
  const int whole = count - count % kLanes;
  for (int begin = 0; begin < whole; begin += kLanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = fold(lanes[lane], values[begin + lane]);
  }
  for (int i = whole; i < count; ++i) start = fold(start, values[i]);
  for (const float lane : lanes) start = fold(start, lane);
  return start;
}

inline float sum_lanes(const float* values, int count) {
  return fold_lanes(values, count, 0, std::plus());
}

inline float peak_of_lanes(const float* values, int count, float least) {
  return fold_lanes(values, count, least, [](float a, float b) { return b > a ? b : a; });
}

}  // namespace shardstep::cpu
