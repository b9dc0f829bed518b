#include "rules/muon/rounds.hpp"

namespace shardstep {
namespace {

class RoundPlanner {
 public:
  RoundPlanner(const std::vector<MatrixSet>& sets, const Partition& partition, RankInfo self)
      : sets_(&sets), partition_(&partition), self_(self) {
    for (std::size_t set = 0; set < sets.size(); ++set) {
      matrices_.insert(matrices_.end(), sets[set].matrices.begin(), sets[set].matrices.end());
      set_of_.resize(matrices_.size(), set);
    }
    routes_ = plan_routes(matrices_, partition, self.world_size);
    plan_.exchanges = routes_.exchanges;
    plan_.cut = routes_.cut;
    plan_.rows.resize(matrices_.size());
    plan_.held.resize(matrices_.size());
    std::int32_t next_cut = 0;
    auto next_whole = static_cast<std::int32_t>(plan_.cut);
    for (std::size_t i = 0; i < matrices_.size(); ++i) {
      matrices_[i].row = routes_.of_matrix[i].cut ? next_cut++ : next_whole++;
      plan_.held[matrices_[i].row] = matrices_[i].held;
    }
  }

  MuonRounds plan(std::int64_t budget) && {
    for (int index = 0; index < routes_.rounds; ++index) {
      std::vector<std::vector<std::size_t>> by_owner(self_.world_size);
      for (std::size_t i = 0; i < matrices_.size(); ++i) {
        const Route& route = routes_.of_matrix[i];
        if (route.round == index)
          by_owner[route.owner == Route::kEveryRank ? self_.rank : route.owner].push_back(i);
      }
      Round& round = plan_.rounds.emplace_back();
      add_own(round, by_owner[self_.rank], budget);
      by_owner[self_.rank].clear();
      add_away(round, by_owner);
    }
    return std::move(plan_);
  }

 private:
  struct Arrival {
    Interval held;
    std::int64_t offset;
  };

  // Lays out the incoming message, and returns each row's pieces in it.
  std::multimap<std::int32_t, Arrival> expect(Round& round, const std::vector<std::size_t>& own) {
    std::vector<std::vector<std::pair<std::int32_t, Interval>>> by_sender(self_.world_size);
    for (const std::size_t i : own) {
      if (routes_.of_matrix[i].owner == Route::kEveryRank) continue;
      each_holder(matrices_[i], (*partition_)[matrices_[i].tensor], [&](int rank, Interval held) {
        if (rank != self_.rank) by_sender[rank].emplace_back(matrices_[i].row, held);
      });
    }
    std::multimap<std::int32_t, Arrival> arrivals;
    std::int64_t offset = 0;
    for (const auto& pieces : by_sender) {
      const std::int64_t before = offset;
      for (const auto& [row, held] : pieces) {
        arrivals.emplace(row, Arrival{held, offset});
        offset += wire_size(held);
      }
      round.received.push_back((offset - before) * kFloat16.bytes());
    }
    plan_.inbox_elements = std::max(plan_.inbox_elements, offset);
    return arrivals;
  }

  void add_own(Round& round, const std::vector<std::size_t>& own, std::int64_t budget) {
    std::vector<MatrixSet> sets;
    for (const MatrixSet& set : *sets_) sets.push_back({set.schedule, {}});
    for (const std::size_t i : own) sets[set_of_[i]].matrices.push_back(matrices_[i]);
    const MuonPlan local = plan_muon(sets, budget);
    const auto arrivals = expect(round, own);
    const std::size_t base = plan_.order.size();
    for (const Wave& wave : local.waves) {
      round.waves.push_back({wave.batch, base + wave.begin, base + wave.end, wave.padded});
      for (std::size_t i = wave.begin; i < wave.end; ++i) {
        const MuonMatrix& matrix = plan_.rows[local.rows[i]] = local.matrices[i];
        plan_.order.push_back(local.rows[i]);
        for (auto [it, end] = arrivals.equal_range(local.rows[i]); it != end; ++it) {
          const auto& [held, offset] = it->second;
          plan_.arrivals.add(
              {0, offset - held.start, matrix.scratch_origin, matrix.cols, matrix.scratch_pitch},
              held);
        }
      }
      plan_.arrivals.end_batch();
    }
    plan_.scratch_elements = std::max(plan_.scratch_elements, local.scratch_elements);
  }

  void add_away(Round& round, const std::vector<std::vector<std::size_t>>& by_owner) {
    round.away.start = std::ssize(plan_.order);
    std::int64_t offset = 0;
    for (const std::vector<std::size_t>& owned : by_owner) {
      const std::int64_t before = offset;
      for (const std::size_t i : owned) {
        const Matrix& matrix = matrices_[i];
        plan_.rows[matrix.row] = row_of(matrix, offset - matrix.held.start, matrix.cols);
        plan_.order.push_back(matrix.row);
        offset += wire_size(matrix.held);
      }
      round.sent.push_back((offset - before) * kFloat16.bytes());
    }
    round.away.stop = std::ssize(plan_.order);
    plan_.outbox_elements = std::max(plan_.outbox_elements, offset);
  }

  const std::vector<MatrixSet>* sets_;
  const Partition* partition_;
  RankInfo self_;
  std::vector<Matrix> matrices_;
  std::vector<std::size_t> set_of_;
  Routes routes_;
  MuonRounds plan_;
};

}  // namespace

MuonRounds plan_rounds(const std::vector<MatrixSet>& sets, const Partition& partition,
                       RankInfo self, std::int64_t budget) {
  return RoundPlanner(sets, partition, self).plan(budget);
}

}  // namespace shardstep
