// AdamW.
#pragma once

#include "rules/rule.hpp"
#include "shardstep/error.hpp"

namespace shardstep {

template <>
struct RuleTraits<AdamW> : Elementwise {
  static constexpr const char* kName = "adamw";
  static constexpr const char* kTitle = "AdamW";
  static constexpr std::tuple kRates{
      Option<AdamW, double>{"lr", &AdamW::lr},
      Option<AdamW, double>{"eps", &AdamW::eps},
      Option<AdamW, double>{"weight_decay", &AdamW::weight_decay},
      OptionPair<AdamW>{"betas", &AdamW::beta1, &AdamW::beta2},
      Option<AdamW, bool>{"maximize", &AdamW::maximize},
      kCautiousDecay<AdamW>,
      Unsupported{"differentiable", "autograd cannot see into the step"},
  };
  static constexpr std::tuple kStructure{Option<AdamW, bool>{"amsgrad", &AdamW::amsgrad},
                                         kMoments<AdamW>, kMasterBits<AdamW>};
  static constexpr bool kPacks = true;
  static constexpr std::array kSlots{kStepSlot, kMeanSlot, kSquareSlot,
                                     StateSlot{"max_exp_avg_sq", "amsgrad"}};

  static RuleRow row(const Scope& scope, const AdamW& rule, double /*lr_gain*/) {
    check_fraction(scope, "betas[0]", rule.beta1);
    check_fraction(scope, "betas[1]", rule.beta2);
    check_amount(scope, "eps", rule.eps);
    check_amount(scope, "lr / (1 - betas[0])", rule.lr / (1 - rule.beta1));
    if (rule.moments == MomentFormat::kPacked) check_packed_betas(scope, rule);
    float limit = 0;
    dispatch_moments<kPacks>(rule.moments, [&](auto codec) { limit = codec.kGradientLimit; });
    return {.update = {.first = Average::of(rule.beta1),
                       .second = Average::of(rule.beta2),
                       .eps = static_cast<float>(rule.eps)},
            .lr_gain = 1 / (1 - rule.beta1),
            .beta1 = rule.beta1,
            .beta2 = rule.beta2,
            .maximize = rule.maximize,
            .inverse_limit = 1 / limit};
  }

  // The limit leaves room for one rounding of v downwards.
  static void check_packed_betas(const Scope& scope, const AdamW& rule) {
    constexpr double kLimit = 13;
    const double fading = rule.beta1 == 0 ? 1 : 1 - rule.beta1 * rule.beta1 / rule.beta2;
    const double most = (1 - rule.beta1) / std::sqrt((1 - rule.beta2) * std::max(fading, 0.0));
    if (most <= kLimit) return;
    throw ValueError(cat(scope, "with betas (", rule.beta1, ", ", rule.beta2,
                         "), m / sqrt(v) can reach ", std::ceil(most),
                         R"(, and moments="packed" holds it up to )", kLimit,
                         R"(; choose other betas, or moments="bfloat16")"));
  }

  template <class Math>
  SHARDSTEP_INLINE static float apply(const Update& update, float gradient, float weight,
                                      Moments& moments) {
    auto& [mean, square, largest, kept] = moments;
    mean = update.first.mix<Math>(mean, gradient);
    square = update.second.mix<Math>(square, gradient * gradient);
    const bool amsgrad = kept > 2;
    largest = !amsgrad || square > largest ? square : largest;
    const float denominator = Math::line(update.correction, Math::root(largest), update.eps);
    // With eps = 0, an element that has seen no gradient would otherwise turn into NaN.
    const float direction = Math::quotient(mean, denominator);
    return Math::line(-update.rate, direction, update.decayed(weight, direction));
  }
};

}  // namespace shardstep
