#include "sharding/tiling.hpp"

#include <algorithm>

namespace shardstep {

void Tiling::add(int rank, const Region& region) {
  members.push_back(rank);
  if (region.size() == 0) return;
  Shape numbers{region.interval().start, region.interval().stop};
  for (const Shape* each : {&region.box().offset, &region.box().size})
    numbers.insert(numbers.end(), each->begin(), each->end());
  const auto [found, fresh] = known_.try_emplace(std::move(numbers), regions.size());
  if (fresh) {
    regions.push_back(region);
    holders.emplace_back();
  }
  holders[found->second].push_back(rank);
}

std::size_t Tiling::copies() const {
  std::size_t most = 1;
  for (const std::vector<int>& ranks : holders) most = std::max(most, ranks.size());
  return most;
}

std::optional<std::pair<std::size_t, std::size_t>> Tiling::place_of(int rank) const {
  for (std::size_t region = 0; region < holders.size(); ++region) {
    const auto found = std::ranges::lower_bound(holders[region], rank);
    if (found != holders[region].end() && *found == rank)
      return std::pair{region, static_cast<std::size_t>(found - holders[region].begin())};
  }
  return std::nullopt;
}

std::shared_ptr<const Tiling> Tiling::of_one_rank(const Shape& shape) {
  return of_zero(shape, {0, size_of(shape)});
}

std::shared_ptr<const Tiling> Tiling::of_zero(const Shape& shape, const Bounds& bounds) {
  auto tiling = std::make_shared<Tiling>();
  for (int rank = 0; rank + 1 < std::ssize(bounds); ++rank) {
    const Interval held = interval_of(bounds, rank);
    held.size() > 0 ? tiling->add(rank, {shape, held}) : tiling->members.push_back(rank);
  }
  return tiling;
}

}  // namespace shardstep
