#include "rules/adamw.hpp"

namespace shardstep {

RuleRow rule_row(const Scope& scope, const AdamW& rule) {
  check_amount(scope, "lr", rule.lr);
  check_fraction(scope, "betas[0]", rule.beta1);
  check_fraction(scope, "betas[1]", rule.beta2);
  check_amount(scope, "eps", rule.eps);
  check_amount(scope, "weight_decay", rule.weight_decay);
  check_amount(scope, "lr * weight_decay", rule.lr * rule.weight_decay);
  check_amount(scope, "lr / (1 - betas[0])", rule.lr / (1 - rule.beta1));

  const Update update{
      .first = Average::of(rule.beta1),
      .second = Average::of(rule.beta2),
      .eps = static_cast<float>(rule.eps),
  };
  return {update,     rule.lr,    rule.weight_decay, 1 / (1 - rule.beta1),
          rule.beta1, rule.beta2, rule.maximize};
}

}  // namespace shardstep
