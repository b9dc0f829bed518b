#include "shardstep/forecast.hpp"

#include <map>
#include <set>

#include "guard/guard_reducer.hpp"
#include "optimizer/step_plan.hpp"
#include "sharding/zero.hpp"

namespace shardstep::detail {
namespace {

std::shared_ptr<const Tiling> tiling_of(const Planned& tensor, int world_size) {
  const FlatLayout layout(tensor.shape, world_size);
  auto tiling = std::make_shared<Tiling>();
  for (int rank = 0; rank < world_size; ++rank) {
    Part part{tensor.shape, layout.range(rank).first, layout.range(rank).second};
    if (tensor.boxes) {
      const Box& box = tensor.boxes->at(rank);
      part = {tensor.shape, 0, size_of(box.size), box};
    }
    check_part({"forecast", "a tensor"}, part);
    tiling->add(rank, Region(part));
  }
  return tiling;
}

Partition zero_partition(const std::vector<Planned>& tensors, int world_size) {
  std::vector<ZeroTensor> sizes;
  sizes.reserve(tensors.size());
  for (const Planned& each : tensors)
    sizes.push_back(zero_tensor(each.shape, each.dtype, each.rule));
  return plan_zero(sizes, world_size);
}

void add_state(CostEstimate& cost, const Planned& tensor, const Tiling& tiling) {
  const std::int64_t width = state_bytes(tensor.rule, tensor.dtype);
  for (std::size_t region = 0; region < tiling.regions.size(); ++region) {
    for (const int rank : tiling.holders[region]) {
      cost.elements[rank] += tiling.regions[region].size();
      cost.state_bytes[rank] += tiling.regions[region].size() * width;
    }
  }
}

}  // namespace

CostEstimate forecast(const std::vector<Planned>& tensors, int world_size, bool zero) {
  const Partition partition = zero ? zero_partition(tensors, world_size) : Partition{};
  const std::vector<std::int64_t> none(world_size);
  CostEstimate cost{none, none, none, std::vector<double>(world_size)};
  std::set<std::size_t> rules;
  for (const Planned& tensor : tensors) rules.insert(tensor.rule.index());
  Catalog catalog{{}, static_cast<int>(rules.size())};
  std::map<std::pair<Shape, const void*>, std::shared_ptr<const Tiling>> tilings;
  std::vector<std::int64_t> widths;
  for (const Planned& tensor : tensors) {
    std::shared_ptr<const Tiling>& tiling = tilings[{tensor.shape, tensor.boxes.get()}];
    if (zero) tiling = Tiling::of_zero(tensor.shape, partition[widths.size()]);
    if (!tiling) tiling = tiling_of(tensor, world_size);
    catalog.entries.push_back({"", tensor.shape, tensor.rule, tiling, widths.size()});
    widths.push_back(tensor.dtype.bytes());
    add_state(cost, tensor, *tiling);
  }
  Traffic each = GuardReducer::traffic(catalog, world_size);
  if (zero) each = each + ZeroPlan(partition, widths, world_size).traffic();
  cost.calls = each.calls;
  cost.bytes_sent.assign(world_size, each.bytes_sent);
  const Workload workload{catalog.entries, {}};
  each_rule([&]<class Traits>(Traits, std::size_t) { Traits::estimate(workload, cost); });
  return cost;
}

}  // namespace shardstep::detail
