// Sorts matrices into waves: batches that go through the iteration together, in bounded scratch.
// The plan depends on shapes alone, never on which gradients are present.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/muon.hpp"
#include "rules/muon/matrices.hpp"
#include "rules/muon/newton_schulz.hpp"

namespace shardstep {

struct Wave {
  Batch batch;
  std::size_t begin;  // Its matrices in the plan.
  std::size_t end;
  bool padded;  // Scratch must be cleared before they are packed.
};

struct MuonPlan {
  std::vector<MuonMatrix> matrices;
  std::vector<std::int32_t> rows;  // Each one's Matrix::row.
  std::vector<Wave> waves;
  std::int64_t scratch_elements = 0;
};

MuonMatrix row_of(const Matrix& matrix, std::int64_t scratch_origin, std::int64_t scratch_pitch);

// Scratch stays within `budget` elements, unless one matrix alone needs more.
MuonPlan plan_muon(const std::vector<MatrixSet>& sets, std::int64_t budget);

}  // namespace shardstep
