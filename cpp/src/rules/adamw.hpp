// AdamW's options, checked and turned into a table row.
#pragma once

#include "base/checks.hpp"
#include "kernels/guard.hpp"
#include "shardstep/adamw.hpp"

namespace shardstep {

RuleRow rule_row(const Scope& scope, const AdamW& rule);

}  // namespace shardstep
