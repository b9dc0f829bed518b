// Points rows of a step's tables at the copies of their arrays that lie in staging memory.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/tables.hpp"

namespace shardstep {

// A row's arrays: its moments, and then these two.
inline constexpr int kMasterArray = kMostMoments;
inline constexpr int kGradientArray = kMasterArray + 1;
inline constexpr int kRowArrays = kGradientArray + 1;

struct StagedRow {
  std::int64_t row;
  std::intptr_t shifts[kRowArrays];  // From each element to its copy, in bytes. Zero for no copy.
};

// The rows travel as a kernel's arguments, since a copy would wait behind the state's.
struct RetargetArgs {
  static constexpr int kMostRows = 80;

  const View* gradients;
  const TensorRow* tensors;
  View* staged_gradients;
  TensorRow* staged_tensors;
  std::int64_t count;
  StagedRow rows[kMostRows];
};

SHARDSTEP_INLINE void retarget_row(const RetargetArgs& args, std::int64_t index) {
  const StagedRow staged = args.rows[index];
  const auto shift = [&](void*& data, int array) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    data = reinterpret_cast<void*>(reinterpret_cast<std::intptr_t>(data) + staged.shifts[array]);
  };
  TensorRow& row = args.staged_tensors[staged.row];
  View& gradient = args.staged_gradients[staged.row];
  // Kernels load the padding with the rest, so it is copied too.
  memcpy(&row, &args.tensors[staged.row], sizeof row);
  memcpy(&gradient, &args.gradients[staged.row], sizeof gradient);
  for (int array = 0; array < kMostMoments; ++array) shift(row.moments[array], array);
  shift(row.extra, kMasterArray);
  shift(gradient.data, kGradientArray);
}

}  // namespace shardstep
