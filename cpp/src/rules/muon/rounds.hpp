// One rank's part in Muon: what it sends, receives and iterates on in each round.
#pragma once

#include <vector>

#include "base/moves.hpp"
#include "rules/muon/owners.hpp"
#include "rules/muon/waves.hpp"

namespace shardstep {

struct Round {
  std::vector<Wave> waves;  // Their matrices are places in MuonRounds::order.
  Interval away;            // Likewise: those that other ranks iterate on.
  // In bytes, for each peer, on the way to the owners.
  std::vector<std::int64_t> sent;
  std::vector<std::int64_t> received;
};

struct MuonRounds {
  // One row for each matrix, in the same order on every rank, the cut ones first. A matrix is
  // packed into scratch if this rank owns it, and otherwise into the outgoing message.
  std::vector<MuonMatrix> rows;
  std::vector<Interval> held;
  std::int64_t cut = 0;

  std::vector<std::int32_t> order;  // The rows, as they are packed.
  std::vector<Round> rounds;
  PieceList arrivals;  // Between scratch and the incoming message, a batch for each wave.
  bool exchanges = false;
  std::int64_t scratch_elements = 0;
  std::int64_t outbox_elements = 0;
  std::int64_t inbox_elements = 0;
};

struct RankInfo {
  int rank = 0;
  int world_size = 1;
};

// `budget` is plan_muon's.
MuonRounds plan_rounds(const std::vector<MatrixSet>& sets, const Partition& partition,
                       RankInfo self, std::int64_t budget);

}  // namespace shardstep
