#include "rules/muon/owners.hpp"

#include <set>

#include "kernels/norms.hpp"

namespace shardstep {
namespace {

// What a rank sends, and what it receives, in one round: 256 MiB each.
constexpr std::int64_t kRoundElements = std::int64_t{1} << 27;
// A matrix is not moved for a gain below this, which sending it would eat.
constexpr double kTolerance = 1.02;

struct Task {
  std::size_t matrix;
  double work;
  int home;  // The rank that holds most of it.
  bool cut;
};

struct Assignment {
  std::vector<int> owners;  // For each task.
  double slowest = 0;
};

// Leaves whole matrices at home while that rank's work stays within `keep`. The rest go, largest
// first, to the least busy rank.
Assignment assign(const std::vector<Task>& tasks, int world_size, double keep) {
  Assignment result{std::vector<int>(tasks.size(), -1)};
  std::vector<double> loads(world_size);
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    if (tasks[i].cut || loads[tasks[i].home] + tasks[i].work > keep) continue;
    result.owners[i] = tasks[i].home;
    loads[tasks[i].home] += tasks[i].work;
  }
  std::set<std::pair<double, int>> idle;
  for (int rank = 0; rank < world_size; ++rank) idle.emplace(loads[rank], rank);
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    if (result.owners[i] >= 0) continue;
    const int owner =
        loads[tasks[i].home] == idle.begin()->first ? tasks[i].home : idle.begin()->second;
    idle.erase({loads[owner], owner});
    idle.emplace(loads[owner] += tasks[i].work, owner);
    result.owners[i] = owner;
  }
  result.slowest = idle.rbegin()->first;
  return result;
}

// The assignment that moves least among those that are about as fast as any.
Assignment choose(const std::vector<Task>& tasks, int world_size) {
  Assignment free = assign(tasks, world_size, 0);
  for (const double keep : {std::numeric_limits<double>::infinity(), free.slowest}) {
    Assignment kept = assign(tasks, world_size, keep);
    if (kept.slowest <= kTolerance * free.slowest) return kept;
  }
  return free;
}

// Fills in the loads, and returns the most that any rank sends or receives.
std::int64_t add_loads(Routes& routes, const std::vector<Matrix>& matrices,
                       const Partition& partition) {
  std::int64_t most = 0;
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    const int owner = routes.of_matrix[i].owner;
    if (owner == Route::kEveryRank) continue;
    routes.loads[owner].work += matrices[i].work();
    each_holder(matrices[i], partition[matrices[i].tensor], [&](int rank, Interval held) {
      if (rank == owner) return;
      most = std::max({most, routes.loads[rank].sent += wire_size(held),
                       routes.loads[owner].received += wire_size(held)});
    });
  }
  return most;
}

}  // namespace

Traffic Routes::traffic(int rank) const {
  const auto world_size = static_cast<int>(loads.size());
  return Traffic::all_reduce(cut * std::int64_t{sizeof(Magnitude)}, world_size) +
         Traffic{exchanges ? 2 * rounds : 0,
                 (loads[rank].sent + loads[rank].received) * kFloat16.bytes()};
}

Routes plan_routes(const std::vector<Matrix>& matrices, const Partition& partition,
                   int world_size) {
  Routes routes{std::vector<Route>(matrices.size()), std::vector<Routes::Load>(world_size)};
  std::vector<Task> tasks;
  for (std::size_t i = 0; i < matrices.size() && !partition.empty(); ++i) {
    const Bounds& bounds = partition[matrices[i].tensor];
    if (bounds.empty()) continue;
    std::pair<std::int64_t, int> most{0, 0};
    each_holder(matrices[i], bounds, [&](int rank, Interval held) {
      if (held.size() > most.first) most = {held.size(), rank};
    });
    tasks.push_back(
        {i, matrices[i].work(), most.second, most.first < matrices[i].rows * matrices[i].cols});
  }
  if (tasks.empty()) return routes;
  std::ranges::stable_sort(tasks, std::greater{}, &Task::work);
  const std::vector<int> owners = choose(tasks, world_size).owners;
  for (std::size_t i = 0; i < tasks.size(); ++i)
    routes.of_matrix[tasks[i].matrix] = {owners[i], 0, tasks[i].cut};

  routes.cut = std::ranges::count(tasks, true, &Task::cut);
  const std::int64_t traffic = add_loads(routes, matrices, partition);
  routes.exchanges = traffic > 0;
  routes.rounds = static_cast<int>(
      std::max<std::int64_t>(round_up(traffic, kRoundElements) / kRoundElements, 1));
  // Each owner deals its matrices out in order of size, so that a round is about as long on all.
  std::vector<int> dealt(world_size);
  for (std::size_t i = 0; i < tasks.size(); ++i)
    routes.of_matrix[tasks[i].matrix].round = dealt[owners[i]]++ % routes.rounds;
  routes.rounds = std::min(routes.rounds, std::ranges::max(dealt));
  return routes;
}

}  // namespace shardstep
