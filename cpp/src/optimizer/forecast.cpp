#include "shardstep/forecast.hpp"

#include "guard/guard_reducer.hpp"
#include "optimizer/step_plan.hpp"
#include "sharding/zero.hpp"

namespace shardstep::detail {
namespace {

Partition partition_of(const std::vector<Planned>& tensors, int world_size, bool zero) {
  std::vector<ZeroTensor> sizes;
  Partition flat;
  for (const auto& [shape, dtype, rule] : tensors) {
    const FlatLayout layout(shape, world_size);
    if (zero) {
      sizes.push_back(zero_tensor(shape, dtype, rule));
      continue;
    }
    Bounds& bounds = flat.emplace_back(1, 0);
    for (int rank = 0; rank < world_size; ++rank) bounds.push_back(layout.range(rank).second);
  }
  return zero ? plan_zero(sizes, world_size) : flat;
}

}  // namespace

CostEstimate forecast(const std::vector<Planned>& tensors, int world_size, bool zero) {
  Workload workload{{}, partition_of(tensors, world_size, zero)};
  const std::vector<std::int64_t> none(world_size);
  CostEstimate cost{none, none, none, std::vector<double>(world_size)};
  std::vector<std::int64_t> widths;
  for (const auto& [shape, dtype, rule] : tensors) {
    const Bounds& bounds = workload.partition[widths.size()];
    workload.items.push_back({&rule, shape, {}});
    widths.push_back(dtype.bytes());
    std::int64_t state_width = 0;
    for (const StateSlot& slot : slots_of(rule, dtype))
      state_width += slot.kind == StateSlot::Kind::kStep ? 0 : slot.dtype.bytes();
    for (int rank = 0; rank < world_size; ++rank) {
      cost.elements[rank] += interval_of(bounds, rank).size();
      cost.state_bytes[rank] += interval_of(bounds, rank).size() * state_width;
    }
  }
  Traffic each = GuardReducer::traffic(std::ssize(tensors), world_size);
  if (zero) each = each + ZeroPlan(workload.partition, widths, world_size).traffic();
  cost.calls = each.calls;
  cost.bytes_sent.assign(world_size, each.bytes_sent);
  each_rule([&]<class Traits>(Traits, std::size_t) { Traits::estimate(workload, cost); });
  return cost;
}

}  // namespace shardstep::detail
