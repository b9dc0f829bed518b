// All that an engine is made from, checked and agreed among the ranks before it takes any memory.
#pragma once

#include <string_view>
#include <vector>

#include "optimizer/placement.hpp"

namespace shardstep {

struct Request {
  std::string_view call;
  std::vector<Group> groups;
  GuardOptions guard;
  Ranks ranks;
  Stream stream;
  bool drops_window = false;
};

struct StepPlan {
  std::vector<Group> groups;
  ParamTable params;
  Ranks ranks;
  Agreement agreement;
  std::vector<MatrixSet> matrix_sets;  // One for each group.
  std::vector<double> lr_scales;       // Each group's largest.
};

// Collective, unless the layout is that of `previous`. With a window open, it must be.
StepPlan plan_step(Request request, const Agreement* previous, bool window_open);

void check_guard(std::string_view call, const GuardOptions& guard);
// Checks the rule's options.
RuleRow row_of(const Scope& scope, const Rule& rule, double lr_scale);

}  // namespace shardstep
