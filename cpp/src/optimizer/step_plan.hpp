// All that an engine is made from, checked and agreed among the ranks before it takes any memory.
#pragma once

#include <string_view>
#include <vector>

#include "params/param_table.hpp"
#include "rules/registry.hpp"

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
  ParamTable params;
  Ranks ranks;
  Fields structure;              // What the ranks have compared.
  std::vector<double> lr_gains;  // Each group's largest.
  bool new_layout = true;  // The ranks have just talked, and will again once they have memory.
};

// Collective, unless the layout is that of `previous`. With a window open, it must be.
StepPlan plan_step(Request request, const StepPlan* previous, bool window_open);

ZeroTensor zero_tensor(const Shape& shape, DType dtype, const Rule& rule);
void check_guard(std::string_view call, const GuardOptions& guard);

}  // namespace shardstep
