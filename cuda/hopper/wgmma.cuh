// The tensor cores: a warpgroup adds a 64-by-16 times a 16-by-N matrix to sums in its registers.
#pragma once

#include <type_traits>

#include "hopper/ptx.cuh"
#include "hopper/shapes.hpp"
#include "kernels/scalar.hpp"

namespace shardstep::cuda::hopper {

// A thread has 32 for each box of columns.
using StripSums = float[32 * kTileBoxes];

// Describes the `slice`-th 16 along k of boxes that lie one after another, in the copy engine's
// 128-byte swizzle. With `kAcross`, k counts a box's rows, and otherwise its columns.
template <bool kAcross>
__device__ std::uint64_t describe(Address boxes, int slice) {
  constexpr std::uint64_t kEightRows = 8 * kRowBytes;
  constexpr std::uint64_t kNextBox = kAcross ? kBoxBytes : 16;
  constexpr std::uint64_t kLayout = kNextBox / 16 << 16U | kEightRows / 16 << 32U | 1ULL << 62U;
  const Address start = boxes + slice * (kAcross ? 16 * kRowBytes : 32);
  return kLayout | (start & 0x3FFFFU) / 16;
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kUnfinished>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kUnfinished) : "memory");
}

// Keeps the compiler from moving a use of the sums above the wait for them.
__device__ inline void pin(StripSums& sums) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// The instruction names every register. These list those of one box, which follow three operands.
// clang-format off
#define SHARDSTEP_NAMES_0 \
  "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18," \
  " %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define SHARDSTEP_NAMES_1 \
  ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50," \
  " %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define SHARDSTEP_NAMES_2 \
  ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82," \
  " %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define SHARDSTEP_NAMES_3 \
  ", %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114," \
  " %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130"
#define SHARDSTEP_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SHARDSTEP_SIXTEEN(i) \
  SHARDSTEP_FOUR(i), SHARDSTEP_FOUR(i + 4), SHARDSTEP_FOUR(i + 8), SHARDSTEP_FOUR(i + 12)
#define SHARDSTEP_SUMS(box) SHARDSTEP_SIXTEEN(32 * box), SHARDSTEP_SIXTEEN(32 * box + 16)
#define SHARDSTEP_WGMMA(n, type, names, flags, ...)                                \
  asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, %2, 0;\n"                   \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." #type "." #type   \
               " {" names                                                          \
               "}, %0, %1, keep, 1, 1, " flags ";\n}"                              \
               : "+l"(a), "+l"(b), "+r"(keep), __VA_ARGS__                         \
               : "n"(int{kAcrossA}), "n"(int{kAcrossB}))

// sums = a b, plus the sums if `keep`.
template <class T, bool kAcrossA, bool kAcrossB, int kBoxes>
__device__ void multiply(StripSums& sums, std::uint64_t a, std::uint64_t b, int keep) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    static_assert(kBoxes == kTileBoxes);
    SHARDSTEP_WGMMA(256, bf16,
                    SHARDSTEP_NAMES_0 SHARDSTEP_NAMES_1 SHARDSTEP_NAMES_2 SHARDSTEP_NAMES_3,
                    "%131, %132",
                    SHARDSTEP_SUMS(0), SHARDSTEP_SUMS(1), SHARDSTEP_SUMS(2), SHARDSTEP_SUMS(3));
  } else if constexpr (kBoxes == 1) {
    SHARDSTEP_WGMMA(64, f16, SHARDSTEP_NAMES_0, "%35, %36", SHARDSTEP_SUMS(0));
  } else if constexpr (kBoxes == 2) {
    SHARDSTEP_WGMMA(128, f16, SHARDSTEP_NAMES_0 SHARDSTEP_NAMES_1, "%67, %68",
                    SHARDSTEP_SUMS(0), SHARDSTEP_SUMS(1));
  } else if constexpr (kBoxes == 3) {
    SHARDSTEP_WGMMA(192, f16, SHARDSTEP_NAMES_0 SHARDSTEP_NAMES_1 SHARDSTEP_NAMES_2, "%99, %100",
                    SHARDSTEP_SUMS(0), SHARDSTEP_SUMS(1), SHARDSTEP_SUMS(2));
  } else {
    SHARDSTEP_WGMMA(256, f16,
                    SHARDSTEP_NAMES_0 SHARDSTEP_NAMES_1 SHARDSTEP_NAMES_2 SHARDSTEP_NAMES_3,
                    "%131, %132",
                    SHARDSTEP_SUMS(0), SHARDSTEP_SUMS(1), SHARDSTEP_SUMS(2), SHARDSTEP_SUMS(3));
  }
}
// clang-format on

}  // namespace shardstep::cuda::hopper
