// Every code of the narrow formats, and their rounding for every kind of value.
#include <cmath>

#include "kernels/state_format.hpp"
#include "support.hpp"

namespace shardstep {
namespace {

// From the format's description, in double precision.
std::pair<double, double> meaning_of(std::uint32_t code) {
  const auto [v, r] = std::div(static_cast<int>(code & 0x7FFFU), 48);
  const double square = std::ldexp(1 + v % 5 / 5.0, v / 5 - 102);
  const double ratio = r < 6 ? r / 48.0 : std::ldexp(1 + r % 6 / 6.0, r / 6 - 4);
  return {(code >> 15U != 0 ? -ratio : ratio) * std::sqrt(square), square};
}

// The mean of `rounded` over evenly spaced noise.
double mean_over_noise(const auto& rounded) {
  constexpr std::uint32_t kSamples = 256;
  double sum = 0;
  for (std::uint32_t i = 0; i < kSamples; ++i) sum += rounded(i << 24U | 1U << 23U);
  return sum / kSamples;
}

TEST(CompactTest, EveryPackedCodeMeansWhatTheFormatSaysAndIsItsOwnNearest) {
  for (std::uint32_t code = 0; code <= 0xFFFF; ++code) {
    const Moments moments = PackedMoments::decode(static_cast<std::uint16_t>(code));
    const auto [mean, square] = meaning_of(code);
    ASSERT_NEAR(moments.second, square, square * 2e-7);
    ASSERT_NEAR(moments.first, mean, std::abs(mean) * 1e-6);
    ASSERT_EQ(PackedMoments::code_of(moments, kHalfway, kHalfway), code);
  }
}

TEST(CompactTest, PackingHasNoBiasBetweenAnyTwoCodes) {
  for (std::uint32_t code = 0; code < 0x7FFF - 48; code += 7) {
    if (code % 48 == 47) continue;
    const auto [mean, square] = meaning_of(code);
    const double mean_step = meaning_of(code + 1).first - mean;
    const double square_step = meaning_of(code + 48).second - square;
    const Moments between_means{static_cast<float>(-mean - 0.3 * mean_step),
                                static_cast<float>(square), 0, 2};
    const Moments between_squares{0, static_cast<float>(square + 0.3 * square_step), 0, 2};
    const auto first = [&](std::uint32_t noise) {
      return PackedMoments::decode(PackedMoments::code_of(between_means, noise, ~noise)).first;
    };
    const auto second = [&](std::uint32_t noise) {
      return PackedMoments::decode(PackedMoments::code_of(between_squares, ~noise, noise)).second;
    };
    ASSERT_NEAR(mean_over_noise(first), between_means.first, mean_step / 256) << code;
    ASSERT_NEAR(mean_over_noise(second), between_squares.second, square_step / 256) << code;
  }
}

template <class Format>
float through(float master, std::uint32_t noise) {
  BFloat16 weight{};
  typename Format::Extra extra{};
  Format::split(master, weight, extra, {noise});
  return Format::join(weight, extra);
}

float through_moment(float moment, std::uint32_t noise) {
  BFloat16 first{};
  BFloat16 second{};
  BFloat16Moments::encode({moment, 0, 0, 2}, {noise}, first, second, second);
  return widen(first);
}

TEST(CompactTest, EveryBFloat16SurvivesAnyNoise) {
  for (std::uint32_t upper = 0; upper <= 0xFFFF; ++upper) {
    const float value = float_of(upper << 16U);
    for (const std::uint32_t noise : {0U, 0x12345678U, ~0U}) {
      for (const float result :
           {through<Master<BFloat16, 16>>(value, noise),
            through<Master<BFloat16, 24>>(value, noise), through_moment(value, noise)}) {
        ASSERT_TRUE(std::isnan(value) ? std::isnan(result) : bits_of(result) == bits_of(value));
      }
    }
  }
  const float nan_of_a_gpu = float_of(kMagnitudeBits);
  EXPECT_TRUE(std::isnan(through<Master<BFloat16, 16>>(nan_of_a_gpu, ~0U)));
  EXPECT_TRUE(std::isnan(through_moment(nan_of_a_gpu, 12345)));
}

TEST(CompactTest, ANarrowMasterHasNoBiasAndItsWeightIsTheNearest) {
  for (std::uint32_t bits = 0x00800000; bits < 0x7F000000; bits += 1'000'003) {
    for (const float master : {float_of(bits), -float_of(bits)}) {
      const double step = float_of((bits >> 16U << 16U) + 0x10000U) - float_of(bits >> 16U << 16U);
      using Sixteen = Master<BFloat16, 16>;
      using TwentyFour = Master<BFloat16, 24>;
      ASSERT_NEAR(mean_over_noise([&](auto noise) { return through<Sixteen>(master, noise); }),
                  master, step / 256);
      ASSERT_EQ(mean_over_noise([&](auto noise) { return through<TwentyFour>(master, noise); }),
                master);
      BFloat16 weight{};
      std::int8_t remainder = 0;
      TwentyFour::split(master, weight, remainder, {kHalfway});
      ASSERT_NEAR(widen(weight), master, step * (0.5 + 1.0 / 256));
    }
  }
}

SHARDSTEP_ON_EACH_DEVICE(CompactStepTest);

TEST_P(CompactStepTest, EveryFormatTakesTheFirstStepAndHandsItsStateToAnother) {
  const Tensor gradient = make(std::vector<float>(1001, 1), {1001});
  for (const auto format :
       {MomentFormat::kFloat32, MomentFormat::kBFloat16, MomentFormat::kPacked}) {
    for (const int bits : {32, 24, 16}) {
      const Tensor weight = gradient.to(GetParam(), kBFloat16);
      Optimizer optimizer(
          {{{{"w", weight}},
            AdamW{.lr = 0.1, .weight_decay = 0, .moments = format, .master_bits = bits}}});
      optimizer.step({{"w", gradient.view()}});
      for (const float value : read(weight)) ASSERT_NEAR(value, 0.9, 0x1p-8);
      const Optimizer other({{{{"w", weight, optimizer.state("w")}}, kPlain}});
      for (const float value : read(other.state("w").at("exp_avg"))) ASSERT_NEAR(value, 0.1, 0.02);
      std::get<AdamW>(optimizer.rule(0)).master_bits = bits == 32 ? 24 : 32;
      EXPECT_THROW(optimizer.step({{"w", gradient.view()}}), ValueError);
    }
  }
}

}  // namespace
}  // namespace shardstep
