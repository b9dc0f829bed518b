// How one tensor and its state are stored, and the types that kernels take for that.
#pragma once

#include <compare>
#include <cstdint>

#include "kernels/master.hpp"
#include "kernels/moments.hpp"
#include "shardstep/moments.hpp"

namespace shardstep {

struct StateFormat {
  Scalar weight = Scalar::kFloat32;
  std::uint8_t master_bits = 32;  // Less only for a bfloat16 weight.
  MomentFormat moments = MomentFormat::kFloat32;
  std::uint8_t arrays = 0;  // That hold the moments.

  bool stochastic() const { return master_bits < 32 || moments != MomentFormat::kFloat32; }
  auto operator<=>(const StateFormat&) const = default;
};

// Calls `body` with the format's Master.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
SHARDSTEP_INLINE void dispatch_master(StateFormat format, Body body) {
  if (format.weight == Scalar::kFloat32) return body(Master<float>{});
  if (format.weight == Scalar::kFloat16) return body(Master<Float16>{});
  if (format.master_bits == 32) return body(Master<BFloat16>{});
  if (format.master_bits == 24) return body(Master<BFloat16, 24>{});
  return body(Master<BFloat16, 16>{});
}

// Calls `body` with the type that codes such moments. Without `kPacks` they are not packed.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <bool kPacks, class Body>
SHARDSTEP_INLINE void dispatch_moments(MomentFormat format, Body body) {
  if (format == MomentFormat::kFloat32) return body(Float32Moments{});
  if constexpr (kPacks) {
    if (format == MomentFormat::kPacked) return body(PackedMoments{});
  }
  return body(BFloat16Moments{});
}

}  // namespace shardstep
