// How a kernel finds the elements of an interval, and the chunks that intervals are cut into.
#pragma once

#include <cstdint>

#include "kernels/scalar.hpp"

namespace shardstep {

struct Axis {
  std::int64_t size = 0;
  std::int64_t stride = 0;

  bool operator==(const Axis&) const = default;
};

// An interval of a tensor's elements, indexed from zero in logical row-major order.
struct View {
  void* data = nullptr;        // Null for an absent gradient.
  const Axis* axes = nullptr;  // Innermost first. Null when element i is data[i].
  std::int64_t first = 0;      // With axes: the logical position of element zero.
  std::int32_t rank = 0;
  Scalar scalar = Scalar::kFloat32;

  SHARDSTEP_INLINE bool contiguous() const { return axes == nullptr; }

  SHARDSTEP_INLINE std::int64_t offset(std::int64_t index) const {
    if (contiguous()) return index;
    std::int64_t rest = first + index;
    std::int64_t offset = 0;
    for (int axis = 0; axis + 1 < rank; ++axis) {
      offset += rest % axes[axis].size * axes[axis].stride;
      rest /= axes[axis].size;
    }
    return offset + rest * axes[rank - 1].stride;
  }

  bool operator==(const View&) const = default;
};

// Where element i lies among rows of `cols` elements that begin `pitch` apart.
SHARDSTEP_INLINE std::int64_t spread(std::int64_t i, std::int64_t cols, std::int64_t pitch) {
  return pitch == cols ? i : i / cols * pitch + i % cols;
}

// The unit of work of a GPU block or a CPU task. Chunks depend on sizes alone, and so does the
// order of every sum.
inline constexpr int kChunkSize = 8192;

struct alignas(16) Chunk {
  std::int64_t begin;  // Within its item.
  std::int32_t item;   // A row of whichever table the kernel walks.
  std::int32_t count;
};

struct Chunks {
  const Chunk* list = nullptr;
  std::int64_t count = 0;
};

}  // namespace shardstep
