#include "rules/muon/jobs.hpp"

#include <map>
#include <tuple>

namespace shardstep {

Jobs::Jobs(std::span<const Catalog::Entry> entries) {
  std::map<std::tuple<const Tiling*, Muon::Matrices, bool, Shape>, std::size_t> known;
  std::vector<const Schedule*> schedules;
  for (const Catalog::Entry& entry : entries) {
    const auto* rule = std::get_if<Muon>(&entry.rule);
    if (rule == nullptr) continue;
    const Tiling* tiling = entry.tiling.get();
    const auto [found, fresh] =
        known.try_emplace({tiling, rule->matrices, rule->transposed, rule->split}, patches_.size());
    if (fresh) patches_.push_back(patches_of(entry.shape, *rule, tiling->regions));
    // Equal schedules get one address.
    auto schedule = std::ranges::find_if(
        schedules, [&](const Schedule* each) { return *each == rule->schedule; });
    if (schedule == schedules.end()) schedule = schedules.insert(schedule, &rule->schedule);
    const bool stacked = entry.shape.size() > 2 && rule->matrices == Muon::Matrices::kBatch;
    std::size_t index = 0;
    for (const Matrix& matrix : matrices_of({}, entry.shape, *rule))
      jobs_.push_back({matrix, patches_[found->second][index++], tiling, *schedule, entry.row,
                       stacked, rule->normuon_beta});
  }
}

}  // namespace shardstep
