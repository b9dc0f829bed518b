// Storage types and their conversions. Like every header in this folder it is compiled for both
// host and device. The host forms have no branches, so that loops over them vectorise.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define SHARDSTEP_INLINE __host__ __device__ __forceinline__
#else
#define SHARDSTEP_INLINE inline __attribute__((always_inline))
#endif

namespace shardstep {

enum class Scalar : std::uint8_t { kFloat32, kBFloat16, kFloat16, kFloat64 };

// Of a weight's or gradient's type.
SHARDSTEP_INLINE int scalar_bytes(Scalar scalar) { return scalar == Scalar::kFloat32 ? 4 : 2; }

struct BFloat16 {
  std::uint16_t bits;
};

struct Float16 {
  std::uint16_t bits;
};

inline constexpr std::uint32_t kMagnitudeBits = 0x7FFFFFFF;
inline constexpr std::uint32_t kInfinityBits = 0x7F800000;

template <class To, class From>
SHARDSTEP_INLINE To cast_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

SHARDSTEP_INLINE std::uint32_t bits_of(float x) { return cast_bits<std::uint32_t>(x); }
SHARDSTEP_INLINE float float_of(std::uint32_t bits) { return cast_bits<float>(bits); }

SHARDSTEP_INLINE float not_a_number() { return float_of(0x7FC00000U); }

// NOLINTNEXTLINE(misc-redundant-expression): one instruction on every device.
SHARDSTEP_INLINE bool is_nan(float x) { return x != x; }
SHARDSTEP_INLINE bool is_finite(float x) { return (bits_of(x) & kMagnitudeBits) < kInfinityBits; }
SHARDSTEP_INLINE bool is_finite(double x) {
  return (cast_bits<std::uint64_t>(x) >> 52U & 0x7FFU) != 0x7FFU;
}

// Written as moves, a GPU merges these two with the packing of halves into words.
SHARDSTEP_INLINE std::uint32_t as_upper_half(std::uint16_t half) {
#ifdef __CUDA_ARCH__
  std::uint32_t word;
  asm("mov.b32 %0, {0, %1};" : "=r"(word) : "h"(half));
  return word;
#else
  return std::uint32_t{half} << 16U;
#endif
}

SHARDSTEP_INLINE std::uint16_t upper_half(std::uint32_t word) {
#ifdef __CUDA_ARCH__
  std::uint16_t half;
  asm("mov.b32 {_, %0}, %1;" : "=h"(half) : "r"(word));
  return half;
#else
  return static_cast<std::uint16_t>(word >> 16U);
#endif
}

SHARDSTEP_INLINE float widen(float x) { return x; }
SHARDSTEP_INLINE float widen(BFloat16 x) { return float_of(as_upper_half(x.bits)); }

SHARDSTEP_INLINE float widen(Float16 x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  const std::uint32_t bits = x.bits;
  const std::uint32_t magnitude = bits & 0x7FFFU;
  const std::uint32_t subnormal =
      bits_of(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  const std::uint32_t rebias = magnitude >= 0x7C00U ? 224U : 112U;
  const std::uint32_t normal = (magnitude << 13U) + (rebias << 23U);
  return float_of((magnitude < 0x400U ? subnormal : normal) | (bits & 0x8000U) << 16U);
#endif
}

// Rounds to nearest, ties to even.
template <class T>
SHARDSTEP_INLINE T narrow(float x);

template <>
SHARDSTEP_INLINE float narrow<float>(float x) {
  return x;
}

template <>
SHARDSTEP_INLINE BFloat16 narrow<BFloat16>(float x) {
  const std::uint32_t bits = bits_of(x);
  const std::uint32_t rounded = (bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U;
  return {static_cast<std::uint16_t>((bits & kMagnitudeBits) > kInfinityBits ? 0x7FC0U : rounded)};
}

template <>
SHARDSTEP_INLINE Float16 narrow<Float16>(float x) {
#ifdef __CUDA_ARCH__
  Float16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
  return half;
#else
  const std::uint32_t magnitude = bits_of(x) & kMagnitudeBits;
  // The last place of 0.5 is that of a float16 subnormal, so the sum does the rounding.
  const std::uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
  const std::uint32_t normal =
      (magnitude - (112U << 23U) + 0xFFFU + (magnitude >> 13U & 1U)) >> 13U;
  std::uint32_t half = magnitude < bits_of(0x1p-14F) ? subnormal : normal;
  half = magnitude >= bits_of(65520.0F) ? 0x7C00U : half;
  half = magnitude > kInfinityBits ? 0x7E00U : half;
  return {static_cast<std::uint16_t>(half | (bits_of(x) >> 16U & 0x8000U))};
#endif
}

// Calls `body` with a value of the C++ type of a weight's or gradient's `scalar`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
SHARDSTEP_INLINE auto dispatch(Scalar scalar, Body body) {
  if (scalar == Scalar::kBFloat16) return body(BFloat16{});
  if (scalar == Scalar::kFloat16) return body(Float16{});
  return body(float{});
}

// A multiplier that float32 may not hold, as two that it does. `power` is a power of two, so the
// product rounds once.
struct Factor {
  float rest = 1;
  float power = 1;

  SHARDSTEP_INLINE static Factor of(double value) {
    const double size = value < 0 ? -value : value;
    const float power = size > 0x1p60 ? 0x1p60F : size < 0x1p-60 ? 0x1p-60F : 1.0F;
    return {static_cast<float>(value / power), power};
  }

  SHARDSTEP_INLINE float times(float x) const { return x * rest * power; }
  bool operator==(const Factor&) const = default;
};

}  // namespace shardstep
