// Token ids, and the fingerprint by which ranks notice that theirs differ.
#pragma once

#include <cstdint>

#include "kernels/digest.hpp"
#include "kernels/rows.hpp"

namespace shardstep {

// A rank's fingerprint twice. Reduced by the maximum, it holds the highest of all and the lowest.
struct Fingerprints {
  std::int64_t highest;
  std::int64_t lowest_inverted;

  SHARDSTEP_INLINE bool differ() const { return highest != ~lowest_inverted; }
};

struct Ids {
  // What every id reads as if the ranks' differ, so that kernels treat them as any bad id.
  static constexpr std::int64_t kDiffering = INT64_MIN;

  Rows places;  // Each row is one id.
  std::int64_t count;
  bool wide;
  const Fingerprints* ranks = nullptr;

  SHARDSTEP_INLINE std::int64_t operator[](std::int64_t index) const {
    if (ranks != nullptr && ranks->differ()) return kDiffering;
    return wide ? *places.row<const std::int64_t>(index) : *places.row<const std::int32_t>(index);
  }
};

// A fingerprint is the sum of every id's share.
struct FingerprintArgs {
  Ids ids;
  Fingerprints* out;

  SHARDSTEP_INLINE std::uint64_t share(std::int64_t index) const {
    return hash_at(index, static_cast<std::uint64_t>(ids[index]));
  }

  SHARDSTEP_INLINE void conclude(std::uint64_t sum) const {
    *out = {static_cast<std::int64_t>(sum), static_cast<std::int64_t>(~sum)};
  }
};

}  // namespace shardstep
