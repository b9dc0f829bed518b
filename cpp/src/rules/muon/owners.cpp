#include "rules/muon/owners.hpp"

#include <limits>
#include <map>

#include "kernels/norms.hpp"

namespace shardstep {
namespace {

// What a rank sends, and what it receives, in one round: 256 MiB each.
constexpr std::int64_t kRoundElements = std::int64_t{1} << 27;
// A matrix is not moved for a gain below this, which sending it would eat.
constexpr double kTolerance = 1.02;

// Places in Routes::owners. The first ones there are the single ranks.
using Choices = std::vector<std::size_t>;

struct Task {
  std::size_t job;
  double work;
  std::size_t home;  // The holders of most of it.
  const Choices* choices;
  bool cut;
  bool stays;
};

class TaskMaker {
 public:
  explicit TaskMaker(std::vector<std::vector<int>>& owners) : owners_(&owners) {
    for (std::size_t place = 0; place < owners.size(); ++place) places_[owners[place]] = place;
  }

  Task make(std::size_t index, const Job& job) {
    // Only a region with the most holders can give each copy an owner.
    std::pair<std::size_t, std::int64_t> most{0, 0};
    std::size_t home = 0;
    for (std::size_t i = 0; i < job.patches.size();) {
      const std::size_t region = job.patches[i].region;
      std::pair<std::size_t, std::int64_t> share{job.tiling->holders[region].size(), 0};
      for (; i < job.patches.size() && job.patches[i].region == region; ++i)
        share.second += job.patches[i].held.size();
      if (share > most) std::tie(most, home) = std::pair{share, region};
    }
    return {index,
            job.matrix.work(),
            place_of(job.tiling->holders[home]),
            &choices(*job.tiling, most.first),
            job.cut(),
            job.is_expert && !job.cut()};
  }

 private:
  std::size_t place_of(const std::vector<int>& ranks) {
    const auto [found, fresh] = places_.try_emplace(ranks, owners_->size());
    if (fresh) owners_->push_back(ranks);
    return found->second;
  }

  const Choices& choices(const Tiling& tiling, std::size_t copies) {
    Choices*& known = choices_of_[{&tiling, copies}];
    if (known != nullptr) return *known;
    Choices found;
    if (copies == 1) found.assign(tiling.members.begin(), tiling.members.end());
    for (const std::vector<int>& holders : tiling.holders) {
      if (copies > 1 && holders.size() == copies) found.push_back(place_of(holders));
    }
    if (distinct_.empty() || distinct_.back() != found) distinct_.push_back(std::move(found));
    return *(known = &distinct_.back());
  }

  std::vector<std::vector<int>>* owners_;
  std::map<std::vector<int>, std::size_t> places_;
  std::map<std::pair<const Tiling*, std::size_t>, Choices*> choices_of_;
  std::deque<Choices> distinct_;
};

struct Assignment {
  std::vector<std::size_t> owners;  // For each task.
  double slowest = 0;
};

// Leaves whole matrices at home while the work there stays within `keep`, and experts always. The
// rest go, largest first, to the least busy owners.
Assignment assign(const std::vector<Task>& tasks, const Routes& routes, double keep) {
  constexpr std::size_t kNobody = ~std::size_t{0};
  Assignment result{std::vector<std::size_t>(tasks.size(), kNobody)};
  std::vector<double> loads(routes.loads.size());
  const auto load_of = [&](std::size_t place) {
    if (place < loads.size()) return loads[place];
    double most = 0;
    for (const int rank : routes.owners[place]) most = std::max(most, loads[rank]);
    return most;
  };
  const auto give = [&](std::size_t i, std::size_t place) {
    result.owners[i] = place;
    for (const int rank : routes.owners[place]) loads[rank] += tasks[i].work;
  };
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    if (tasks[i].stays || tasks[i].choices->size() == 1) give(i, tasks[i].home);
  }
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    const Task& task = tasks[i];
    if (result.owners[i] == kNobody && !task.cut && load_of(task.home) + task.work <= keep)
      give(i, task.home);
  }
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    if (result.owners[i] != kNobody) continue;
    const std::size_t idlest = std::ranges::min(*tasks[i].choices, {}, load_of);
    give(i, load_of(tasks[i].home) == load_of(idlest) ? tasks[i].home : idlest);
  }
  result.slowest = std::ranges::max(loads);
  return result;
}

// The assignment that moves least among those that are about as fast as any.
Assignment choose(const std::vector<Task>& tasks, const Routes& routes) {
  Assignment free = assign(tasks, routes, 0);
  for (const double keep : {std::numeric_limits<double>::infinity(), free.slowest}) {
    Assignment kept = assign(tasks, routes, keep);
    if (kept.slowest <= kTolerance * free.slowest) return kept;
  }
  return free;
}

// Fills in the loads, and returns the most that any rank sends or receives.
std::int64_t add_loads(Routes& routes, std::span<const Job> jobs) {
  std::int64_t most = 0;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    const std::vector<int>& owners = routes.owners[routes.of_job[i].owners];
    if (jobs[i].cut()) routes.shared_norms += std::ssize(owners);
    for (const int owner : owners) routes.loads[owner].work += jobs[i].matrix.work();
    each_holder(jobs[i], owners.size(), [&](const Patch& patch, int holder, std::size_t copy) {
      if (holder == owners[copy]) return;
      most = std::max({most, routes.loads[holder].sent += wire_size(patch.held),
                       routes.loads[owners[copy]].received += wire_size(patch.held)});
    });
  }
  return most;
}

}  // namespace

Traffic Routes::traffic(int rank) const {
  const auto world_size = static_cast<int>(loads.size());
  return Traffic::all_reduce(shared_norms * std::int64_t{sizeof(Magnitude)}, world_size) +
         Traffic{exchanges ? 2 * rounds : 0,
                 (loads[rank].sent + loads[rank].received) * kFloat16.bytes()};
}

Routes plan_routes(std::span<const Job> jobs, int world_size) {
  Routes routes{std::vector<Route>(jobs.size()), {}, std::vector<Routes::Load>(world_size)};
  if (jobs.empty()) return routes;
  for (int rank = 0; rank < world_size; ++rank) routes.owners.push_back({rank});
  TaskMaker maker(routes.owners);
  std::vector<Task> tasks;
  tasks.reserve(jobs.size());
  for (const Job& job : jobs) tasks.push_back(maker.make(tasks.size(), job));
  std::ranges::stable_sort(tasks, std::greater{}, &Task::work);
  const std::vector<std::size_t> owners = choose(tasks, routes).owners;
  for (std::size_t i = 0; i < tasks.size(); ++i) routes.of_job[tasks[i].job].owners = owners[i];

  const std::int64_t traffic = add_loads(routes, jobs);
  routes.exchanges = traffic > 0;
  routes.rounds = static_cast<int>(
      std::max<std::int64_t>(round_up(traffic, kRoundElements) / kRoundElements, 1));
  // Owners deal their matrices out in order of size, so that a round is about as long on all.
  std::vector<int> dealt(routes.owners.size());
  for (std::size_t i = 0; i < tasks.size(); ++i)
    routes.of_job[tasks[i].job].round = dealt[owners[i]]++ % routes.rounds;
  routes.rounds = std::min(routes.rounds, std::ranges::max(dealt));
  return routes;
}

}  // namespace shardstep
