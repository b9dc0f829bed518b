// The masked lookup in a shard of an embedding table, and its gradient.
#pragma once

#include <cstdint>

#include "kernels/ids.hpp"

namespace shardstep {

struct VocabRange {
  std::int64_t size;
  std::int64_t start;
  std::int64_t stop;

  SHARDSTEP_INLINE bool knows(std::int64_t id) const { return id >= 0 && id < size; }
  SHARDSTEP_INLINE bool owns(std::int64_t id) const { return id >= start && id < stop; }
};

// Where a GPU reports ids outside the vocabulary. It keeps the largest, read as unsigned, so that
// every rank reports the same one. The CPU is never given any.
struct Alarm {
  std::uint64_t* worst = nullptr;  // On the device. Null to report nothing.
  std::int32_t* raised = nullptr;  // On the host.
};

struct LookupArgs {
  Rows table;
  Ids ids;
  void* out;
  std::int64_t width;
  VocabRange range;
  Alarm alarm;
};

// An id's rows are summed in their order, in pieces of this many, and then the pieces' sums.
inline constexpr int kRowsPerPiece = 32;

struct VocabGradientArgs {
  Ids ids;
  Rows grad_out;
  Rows into;
  std::int64_t width;
  VocabRange range;
  std::int64_t padding;
  bool adds;  // Otherwise `into` starts from zero, and is row-major.
  void* scratch;
  Alarm alarm;

  SHARDSTEP_INLINE std::int64_t into_bytes() const {
    return (range.stop - range.start) * width * scalar_bytes(into.scalar);
  }
  SHARDSTEP_INLINE bool takes(std::int64_t id) const { return range.owns(id) && id != padding; }
};

}  // namespace shardstep
