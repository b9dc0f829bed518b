// Which rank orthogonalises each matrix, and in which round of the exchange. Every rank computes
// the same answer from shapes and intervals alone.
#pragma once

#include <algorithm>
#include <vector>

#include "comm/traffic.hpp"
#include "rules/muon/matrices.hpp"
#include "sharding/partition.hpp"

namespace shardstep {

struct Route {
  static constexpr int kEveryRank = -1;

  int owner = kEveryRank;
  int round = 0;
  bool cut = false;  // No rank holds all of it.
};

struct Routes {
  // A rank's operations, and the 16-bit elements that it sends to owners and receives as one.
  struct Load {
    double work = 0;
    std::int64_t sent = 0;
    std::int64_t received = 0;
  };

  std::vector<Route> of_matrix;
  std::vector<Load> loads;
  std::int64_t cut = 0;  // So many matrices' norms are summed over the ranks.
  int rounds = 1;
  bool exchanges = false;  // If so, each round has one to the owners and one back.

  Traffic traffic(int rank) const;
};

// The 16-bit elements that a piece takes in a message.
inline std::int64_t wire_size(Interval held) { return round_up(held.size(), 4); }

// Calls `body(rank, held)` for each rank that holds some of the matrix.
template <class Body>
void each_holder(const Matrix& matrix, const Bounds& bounds, Body body) {
  auto rank = static_cast<int>(std::ranges::upper_bound(bounds, matrix.first) - bounds.begin()) - 1;
  for (std::int64_t start = 0; start < matrix.rows * matrix.cols; ++rank) {
    const std::int64_t stop = matrix.elements_before(bounds[rank + 1]);
    if (stop > start) body(rank, Interval{start, stop});
    start = stop;
  }
}

// `partition` may be empty, for one process.
Routes plan_routes(const std::vector<Matrix>& matrices, const Partition& partition, int world_size);

}  // namespace shardstep
