#include "shardstep/forecast.hpp"

#include "optimizer/placement.hpp"
#include "optimizer/state.hpp"
#include "rules/muon/owners.hpp"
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

void add_call(CostEstimate& result, std::int64_t calls, std::int64_t bytes) {
  result.calls += calls;
  for (std::int64_t& sent : result.bytes_sent) sent += bytes;
}

void add_all_reduce(CostEstimate& result, std::int64_t words) {
  const std::int64_t ranks = std::ssize(result.work);
  add_call(result, words > 0 ? 1 : 0, 2 * words * kInt64.bytes() * (ranks - 1) / ranks);
}

void add_muon(CostEstimate& result, const std::vector<Matrix>& matrices,
              const Partition& partition) {
  const Routes routes = plan_routes(matrices, partition, static_cast<int>(result.work.size()));
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    const int owner = routes.of_matrix[i].owner;
    result.work[owner] += matrices[i].work();
    result.largest_work = std::max(result.largest_work, matrices[i].work());
    each_holder(matrices[i], partition[matrices[i].tensor], [&](int rank, Interval held) {
      if (rank == owner) return;
      for (const int sender : {rank, owner})
        result.bytes_sent[sender] += wire_size(held) * kFloat16.bytes();
    });
  }
  add_all_reduce(result, 2 * std::ranges::count(routes.of_matrix, true, &Route::cut));
  add_call(result, routes.exchanges ? 2 * routes.rounds : 0, 0);
}

}  // namespace

CostEstimate forecast(const std::vector<Planned>& tensors, int world_size, bool zero) {
  const Partition partition = partition_of(tensors, world_size, zero);
  const std::vector<std::int64_t> none(world_size);
  CostEstimate result{none, none, none, std::vector<double>(world_size)};
  std::vector<Matrix> matrices;
  std::vector<std::int64_t> widths;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const auto& [shape, dtype, rule] = tensors[index];
    widths.push_back(dtype.bytes());
    const std::int64_t state_width = state_bytes_per_element(dtype, rule);
    for (int rank = 0; rank < world_size; ++rank) {
      result.elements[rank] += interval_of(partition[index], rank).size();
      result.state_bytes[rank] += interval_of(partition[index], rank).size() * state_width;
    }
    if (const auto* muon = std::get_if<Muon>(&rule)) {
      for (Matrix& matrix : matrices_of({"forecast", "a tensor"}, shape, {}, *muon)) {
        matrix.tensor = index;
        matrices.push_back(matrix);
      }
    }
  }
  add_all_reduce(result, std::ssize(tensors));
  add_all_reduce(result, ReducedStats{nullptr, std::ssize(tensors)}.size() - std::ssize(tensors));
  add_muon(result, matrices, partition);
  if (!zero) return result;
  for (const auto& each : {std::vector(widths.size(), kFloat32.bytes()), widths}) {
    const Lanes lanes(partition, each, world_size);
    add_call(result, lanes.buckets(), lanes.length() * (world_size - 1));
  }
  return result;
}

}  // namespace shardstep::detail
