// All that an engine is made from, checked and agreed among the ranks before it takes any memory.
#pragma once

#include <string_view>
#include <vector>

#include "params/catalog.hpp"
#include "rules/registry.hpp"

namespace shardstep {

struct Request {
  std::string_view call;
  std::vector<Group> groups;
  GuardOptions guard;
  Ranks ranks;
  Stream stream;
  Memory memory{};
  bool drops_window = false;
  bool expected = false;   // All ranks are known to make it, whether or not they have a change.
  bool rehearsal = false;  // The weights may yet move to another device.
};

struct StepPlan {
  ParamTable params;
  Ranks ranks;
  Memory memory;
  Fields structure;              // If it changes, the ranks must talk.
  std::vector<double> lr_gains;  // Each group's largest.
  std::shared_ptr<const Catalog> catalog{};
  bool new_layout = true;     // The ranks have just talked, and will again once they have memory.
  bool tracks_norms = false;  // As first given. Several ranks must keep to it, or they would hang.
};

// What a rank that plans anew tells the others first, and a rank that does not may tell too.
Fields replanning(bool replans);

// Collective, unless the layout is that of `previous`. With a window open, it must be.
StepPlan plan_step(Request request, const StepPlan* previous, bool window_open);

std::int64_t state_bytes(const Rule& rule, DType weight);  // Of one element.
ZeroTensor zero_tensor(const Shape& shape, DType dtype, const Rule& rule);
void check_guard(std::string_view call, const GuardOptions& guard);

}  // namespace shardstep
