// AdamW.
#pragma once

#include "rules/rule.hpp"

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
      Unsupported{"differentiable", "autograd cannot see into the step"},
  };
  static constexpr std::tuple kStructure{Option<AdamW, bool>{"amsgrad", &AdamW::amsgrad}};
  static constexpr std::array kSlots{kStepSlot, StateSlot{"exp_avg"}, StateSlot{"exp_avg_sq"},
                                     StateSlot{"max_exp_avg_sq", "amsgrad"}};

  static RuleRow row(const Scope& scope, const AdamW& rule, double /*lr_gain*/) {
    check_fraction(scope, "betas[0]", rule.beta1);
    check_fraction(scope, "betas[1]", rule.beta2);
    check_amount(scope, "eps", rule.eps);
    check_amount(scope, "lr / (1 - betas[0])", rule.lr / (1 - rule.beta1));
    return {.update = {.first = Average::of(rule.beta1),
                       .second = Average::of(rule.beta2),
                       .eps = static_cast<float>(rule.eps)},
            .lr_gain = 1 / (1 - rule.beta1),
            .beta1 = rule.beta1,
            .beta2 = rule.beta2,
            .maximize = rule.maximize,
            .squares_gradients = true};
  }

  SHARDSTEP_INLINE static float apply(const Update& update, float gradient, float weight,
                                      Moments& moments) {
    auto& [mean, square, largest, kept] = moments;
    mean = update.first.mix(mean, gradient);
    square = update.second.mix(square, gradient * gradient);
    const bool amsgrad = kept > 2;
    largest = !amsgrad || square > largest ? square : largest;
    const float denominator = sqrtf(largest) * update.correction + update.eps;
    const float direction = mean / denominator;
    // With eps = 0, an element that has seen no gradient would otherwise turn into NaN.
    return weight * update.decay - update.rate * (denominator == 0 ? 0.0F : direction);
  }
};

}  // namespace shardstep
