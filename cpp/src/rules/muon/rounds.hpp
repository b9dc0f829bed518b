// One rank's part in Muon: what it sends, receives and iterates on in each round.
#pragma once

#include <vector>

#include "base/moves.hpp"
#include "kernels/muon.hpp"
#include "rules/muon/owners.hpp"
#include "rules/muon/waves.hpp"

namespace shardstep {

struct Round {
  std::vector<Wave> waves;  // Their patches are places in MuonRounds::order.
  Interval away;            // Likewise: those that other ranks iterate on.
  // Up to here come patches that are sent for another copy as well, and whose result is not used.
  std::int64_t lent_stop = 0;
  // In bytes, for each peer, on the way to the owners.
  std::vector<std::int64_t> sent;
  std::vector<std::int64_t> received;
};

struct MuonRounds {
  // One row for each patch that this rank holds, and then those that it lends. A patch is packed
  // into scratch if this rank owns its matrix, and otherwise into the outgoing message.
  std::vector<MuonPatch> rows;
  std::vector<Interval> held;
  // Norm i is that of the rows from norms[i] to norms[i + 1]. The shared ones come first, in the
  // same order on every rank.
  std::vector<std::size_t> norms{0};
  std::int64_t shared_norms = 0;

  std::vector<std::int32_t> order;  // The rows, as they are packed.
  std::vector<Round> rounds;
  std::vector<std::vector<MuonPlan::Place>> owned;  // The matrices of each wave of each round.
  PieceList arrivals;  // Between scratch and the incoming message, a batch for each wave.
  bool exchanges = false;
  // Every row is a whole matrix that stays here. Rows and norms are then in the order of the waves.
  bool local = false;
  std::int64_t scratch_elements = 0;
  std::int64_t outbox_elements = 0;
  std::int64_t inbox_elements = 0;
};

// `budget` is plan_muon's.
MuonRounds plan_rounds(std::span<const Job> jobs, const Routes& routes, int rank,
                       std::int64_t budget);

}  // namespace shardstep
