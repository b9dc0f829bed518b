// The conversions that both back ends share, over every 16-bit value.
#include <gtest/gtest.h>

#include <cmath>

#include "kernels/master.hpp"

namespace shardstep {
namespace {

TEST(ScalarTest, EveryFloat16WidensToItsValue) {
  for (std::uint16_t bits = 0; bits < 0x7C00; ++bits) {
    const int exponent = bits >> 10;
    const int significand = (bits & 0x3FF) + (exponent > 0 ? 0x400 : 0);
    const float value = std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - 25);
    ASSERT_EQ(widen(Float16{bits}), value);
    ASSERT_EQ(narrow<Float16>(-value).bits, bits | 0x8000);
  }
}

template <class T>
void expect_ties_to_even(std::uint16_t infinity) {
  for (std::uint16_t low = 0, high = 1; high < infinity; ++low, ++high) {
    const auto tie = static_cast<float>((double{widen(T{low})} + widen(T{high})) / 2);
    ASSERT_EQ(narrow<T>(tie).bits, low % 2 == 0 ? low : high);
    ASSERT_EQ(narrow<T>(std::nextafter(tie, 0.0F)).bits, low);
    ASSERT_EQ(narrow<T>(std::nextafter(tie, INFINITY)).bits, high);
  }
  EXPECT_EQ(narrow<T>(INFINITY).bits, infinity);
  EXPECT_TRUE(std::isnan(widen(narrow<T>(float_of(0x7F800001)))));
}

TEST(ScalarTest, NarrowingRoundsToNearestAndTiesToEven) {
  expect_ties_to_even<Float16>(0x7C00);
  expect_ties_to_even<BFloat16>(0x7F80);
}

TEST(ScalarTest, Float16OverflowsHalfwayPastItsLargestValue) {
  EXPECT_EQ(narrow<Float16>(std::nextafter(65520.0F, 0.0F)).bits, 0x7BFF);
  EXPECT_EQ(narrow<Float16>(-65520.0F).bits, 0xFC00);
  EXPECT_EQ(widen(Float16{0xFC00}), -INFINITY);
  for (std::uint16_t bits = 0x7C01; bits < 0x8000; ++bits)
    ASSERT_TRUE(std::isnan(widen(Float16{bits})));
}

TEST(ScalarTest, EveryBFloat16WidensToItsValue) {
  for (std::uint16_t bits = 0; bits < 0x7F80; ++bits) {
    const int exponent = bits >> 7;
    const int significand = (bits & 0x7F) + (exponent > 0 ? 0x80 : 0);
    ASSERT_EQ(widen(BFloat16{bits}), std::ldexp(significand, std::max(exponent, 1) - 134));
  }
}

// A round trip alone would also hold for a weight that is merely cut off.
TEST(ScalarTest, AMasterSplitsIntoItsNearestWeightAndJoinsToTheSameBits) {
  for (std::uint32_t upper = 0; upper <= 0xFFFF; ++upper) {
    for (const std::uint32_t lower : {0U, 1U, 0x7FFFU, 0x8000U, 0xFFFFU}) {
      const float master = float_of(upper << 16U | lower);
      BFloat16 weight{};
      std::int16_t remainder = 0;
      Master<BFloat16>::split(master, weight, remainder, {});
      const float joined = Master<BFloat16>::join(weight, remainder);
      if (std::isnan(master)) {
        ASSERT_TRUE(std::isnan(widen(weight)) && std::isnan(joined));
        continue;
      }
      ASSERT_EQ(weight.bits, lower < 0x8000 ? upper : upper + 1);  // Ties go away from zero.
      ASSERT_EQ(bits_of(joined), bits_of(master));
    }
  }
}

TEST(ScalarTest, AnOverwrittenWeightWinsOverWhatWasKeptBesideIt) {
  for (const std::int16_t stale : {-0x8000, -1, 1, 0x7FFF}) {
    EXPECT_NEAR(Master<BFloat16>::join(narrow<BFloat16>(3), stale), 3, 0x1p-7);
    EXPECT_NEAR(Master<BFloat16>::join(narrow<BFloat16>(0), stale), 0, 1e-40);
    EXPECT_GT(Master<BFloat16>::join(narrow<BFloat16>(INFINITY), stale), 3e38F);
  }
  EXPECT_EQ(Master<Float16>::join(narrow<Float16>(1), 1.0001F), 1.0001F);
  EXPECT_EQ(Master<Float16>::join(narrow<Float16>(1), 1.001F), 1);
}

}  // namespace
}  // namespace shardstep
