// Which ranks orthogonalise each matrix, and in which round of the exchange. Every rank computes
// the same answer from the catalog alone.
//
// Each copy of a replicated matrix has an owner of its own, so no piece leaves its copy. Those
// owners are replicas too, and iterate on the same batch, which is why they get the same bits.
#pragma once

#include <vector>

#include "comm/traffic.hpp"
#include "rules/muon/jobs.hpp"

namespace shardstep {

struct Route {
  std::size_t owners = 0;  // A place in Routes::owners.
  int round = 0;
};

struct Routes {
  // A rank's operations, and the 16-bit elements that it sends to owners and receives as one.
  struct Load {
    double work = 0;
    std::int64_t sent = 0;
    std::int64_t received = 0;
  };

  std::vector<Route> of_job;
  std::vector<std::vector<int>> owners;  // Sets of ranks, with one for each copy.
  std::vector<Load> loads;
  std::int64_t shared_norms = 0;  // One for each copy of a cut matrix, summed over the ranks.
  int rounds = 1;
  bool exchanges = false;  // If so, each round has one to the owners and one back.

  Traffic traffic(int rank) const;
};

// The 16-bit elements that a piece takes in a message.
inline std::int64_t wire_size(Interval held) { return round_up(held.size(), 4); }

// Calls `body(patch, holder, copy)` for each patch of each copy of the matrix.
void each_holder(const Job& job, std::size_t copies, const auto& body) {
  for (const Patch& patch : job.patches) {
    const std::vector<int>& holders = job.tiling->holders[patch.region];
    for (std::size_t copy = 0; copy < copies; ++copy)
      body(patch, holders[copy % holders.size()], copy);
  }
}

Routes plan_routes(std::span<const Job> jobs, int world_size);

}  // namespace shardstep
