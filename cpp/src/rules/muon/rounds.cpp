#include "rules/muon/rounds.hpp"

#include <cmath>
#include <map>

namespace shardstep {
namespace {

class RoundPlanner {
 public:
  RoundPlanner(std::span<const Job> jobs, const Routes& routes, int rank)
      : jobs_(jobs), routes_(&routes), rank_(rank), own_rows_(jobs.size()) {
    plan_.exchanges = routes.exchanges;
    plan_.shared_norms = routes.shared_norms;
    for (const bool cut : {true, false}) {
      for (std::size_t job = 0; job < jobs.size(); ++job) {
        if (jobs[job].cut() == cut) add_rows(job);
      }
    }
  }

  MuonRounds plan(std::int64_t budget) && {
    std::vector<std::vector<std::size_t>> by_round(routes_->rounds);
    for (std::size_t job = 0; job < jobs_.size(); ++job)
      by_round[routes_->of_job[job].round].push_back(job);
    for (const std::vector<std::size_t>& jobs : by_round) {
      Round& round = plan_.rounds.emplace_back();
      add_own(round, jobs, budget);
      add_away(round, jobs);
    }
    if (!plan_.exchanges && plan_.shared_norms == 0) renumber();
    return std::move(plan_);
  }

 private:
  // This rank's patches of one matrix.
  struct OwnRows {
    std::span<const Patch> patches;
    std::size_t first = 0;
    std::size_t copy = 0;
    std::size_t holders = 1;
  };

  struct Arrival {
    const Patch* patch;
    std::int64_t offset;
  };

  const std::vector<int>& owners_of(std::size_t job) const {
    return routes_->owners[routes_->of_job[job].owners];
  }

  OwnRows find_own(const Job& job) {
    auto found = places_.find(job.tiling);
    if (found == places_.end())
      found = places_.emplace(job.tiling, job.tiling->place_of(rank_)).first;
    const auto& place = found->second;
    if (!place) return {};
    const auto [region, copy] = *place;
    return {std::ranges::equal_range(job.patches, region, {}, &Patch::region), plan_.rows.size(),
            copy, job.tiling->holders[region].size()};
  }

  void add_rows(std::size_t index) {
    const Job& job = jobs_[index];
    const OwnRows& own = own_rows_[index] = find_own(job);
    if (!job.cut() && own.patches.empty()) return;
    const auto first_norm = static_cast<std::int32_t>(plan_.norms.size() - 1);
    const std::size_t norms = job.cut() ? owners_of(index).size() : 1;
    for (std::size_t copy = 0; copy < norms; ++copy) {
      for (const Patch& patch :
           !job.cut() || copy == own.copy ? own.patches : own.patches.first(0)) {
        plan_.rows.push_back({.cols = patch.cols,
                              .origin = patch.origin,
                              .pitch = patch.pitch,
                              .tensor = static_cast<std::int32_t>(job.tensor),
                              .lr_scale = static_cast<float>(job.matrix.lr_scale),
                              .root_size = std::sqrt(
                                  static_cast<float>(size_of(job.tiling->regions.front().shape()))),
                              .first_norm = first_norm,
                              .norms = static_cast<std::int32_t>(norms)});
        plan_.held.push_back(patch.held);
      }
      plan_.norms.push_back(plan_.rows.size());
    }
  }

  void renumber() {
    const std::vector<MuonPatch> rows = plan_.rows;
    const std::vector<Interval> held = plan_.held;
    for (std::int32_t i = 0; i < std::ssize(rows); ++i) {
      const std::int32_t row = std::exchange(plan_.order[i], i);
      plan_.rows[i] = rows[row];
      plan_.rows[i].first_norm = i;
      plan_.held[i] = held[row];
    }
    plan_.local = true;
  }

  void place(std::size_t row, std::int64_t origin, std::int64_t pitch) {
    plan_.rows[row].scratch_origin = origin;
    plan_.rows[row].scratch_pitch = pitch;
    plan_.order.push_back(static_cast<std::int32_t>(row));
  }

  // Lays out the incoming message, and returns each job's pieces in it.
  std::multimap<std::size_t, Arrival> expect(Round& round, const std::vector<std::size_t>& owned) {
    std::vector<std::vector<std::pair<std::size_t, const Patch*>>> by_sender(routes_->loads.size());
    for (const std::size_t job : owned) {
      const std::vector<int>& owners = owners_of(job);
      each_holder(jobs_[job], owners.size(), [&](const Patch& patch, int holder, std::size_t copy) {
        if (owners[copy] == rank_ && holder != rank_) by_sender[holder].emplace_back(job, &patch);
      });
    }
    std::multimap<std::size_t, Arrival> arrivals;
    std::int64_t offset = 0;
    for (const auto& pieces : by_sender) {
      const std::int64_t before = offset;
      for (const auto& [job, patch] : pieces) {
        arrivals.emplace(job, Arrival{patch, offset});
        offset += wire_size(patch->held);
      }
      round.received.push_back((offset - before) * kFloat16.bytes());
    }
    plan_.inbox_elements = std::max(plan_.inbox_elements, offset);
    return arrivals;
  }

  void add_own(Round& round, const std::vector<std::size_t>& jobs, std::int64_t budget) {
    std::vector<std::size_t> owned;
    std::map<std::size_t, std::vector<std::size_t>> by_owners;
    for (const std::size_t job : jobs) {
      if (!std::ranges::binary_search(owners_of(job), rank_)) continue;
      owned.push_back(job);
      by_owners[routes_->of_job[job].owners].push_back(job);
    }
    const auto arrivals = expect(round, owned);
    for (const auto& [owners, chosen] : by_owners) {
      const MuonPlan local = plan_muon(jobs_, chosen, budget);
      for (const Wave& wave : local.waves) {
        const std::size_t begin = plan_.order.size();
        const auto matrices = std::span(local.matrices).subspan(wave.begin, wave.end - wave.begin);
        for (const MuonPlan::Place& matrix : matrices) assemble(matrix, arrivals);
        plan_.owned.emplace_back(matrices.begin(), matrices.end());
        round.waves.push_back({wave.batch, begin, plan_.order.size(), wave.padded, wave.origin});
        plan_.arrivals.end_batch();
      }
      plan_.scratch_elements = std::max(plan_.scratch_elements, local.scratch_elements);
    }
  }

  void assemble(const MuonPlan::Place& matrix,
                const std::multimap<std::size_t, Arrival>& arrivals) {
    const auto corner = [&](const Patch& patch) {
      return matrix.origin + patch.row * matrix.pitch + patch.col;
    };
    const OwnRows& own = own_rows_[matrix.job];
    for (std::size_t i = 0; i < own.patches.size(); ++i)
      place(own.first + i, corner(own.patches[i]), matrix.pitch);
    for (auto [it, end] = arrivals.equal_range(matrix.job); it != end; ++it) {
      const auto& [patch, offset] = it->second;
      plan_.arrivals.add({0, offset - patch->held.start, corner(*patch), patch->cols, matrix.pitch},
                         patch->held);
    }
  }

  void add_away(Round& round, const std::vector<std::size_t>& jobs) {
    std::vector<std::vector<std::pair<std::size_t, bool>>> by_owner(routes_->loads.size());
    for (const std::size_t job : jobs) {
      const OwnRows& own = own_rows_[job];
      const std::vector<int>& owners = owners_of(job);
      for (std::size_t copy = own.copy; copy < owners.size(); copy += own.holders) {
        for (std::size_t i = 0; i < own.patches.size() && owners[copy] != rank_; ++i)
          by_owner[owners[copy]].emplace_back(own.first + i, copy != own.copy);
      }
    }
    round.away.start = std::ssize(plan_.order);
    std::vector<std::pair<std::size_t, std::int64_t>> lent;
    std::int64_t offset = 0;
    for (const auto& rows : by_owner) {
      const std::int64_t before = offset;
      for (const auto& [row, again] : rows) {
        const std::int64_t origin = offset - plan_.held[row].start;
        again ? lent.push_back({row, origin}) : place(row, origin, plan_.rows[row].cols);
        offset += wire_size(plan_.held[row]);
      }
      round.sent.push_back((offset - before) * kFloat16.bytes());
    }
    round.away.stop = std::ssize(plan_.order);
    for (const auto& [row, origin] : lent) {
      plan_.rows.push_back(plan_.rows[row]);
      plan_.held.push_back(plan_.held[row]);
      place(plan_.rows.size() - 1, origin, plan_.rows[row].cols);
    }
    round.lent_stop = std::ssize(plan_.order);
    plan_.outbox_elements = std::max(plan_.outbox_elements, offset);
  }

  std::span<const Job> jobs_;
  const Routes* routes_;
  int rank_;
  std::vector<OwnRows> own_rows_;  // For each job.
  std::map<const Tiling*, std::optional<std::pair<std::size_t, std::size_t>>> places_;
  MuonRounds plan_;
};

}  // namespace

MuonRounds plan_rounds(std::span<const Job> jobs, const Routes& routes, int rank,
                       std::int64_t budget) {
  return RoundPlanner(jobs, routes, rank).plan(budget);
}

}  // namespace shardstep
