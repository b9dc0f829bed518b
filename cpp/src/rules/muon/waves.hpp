// Sorts matrices into waves: batches that go through the iteration together, in bounded scratch.
// The plan depends on shapes alone, never on which gradients are present.
#pragma once

#include <cstdint>
#include <vector>

#include "rules/muon/jobs.hpp"
#include "rules/muon/newton_schulz.hpp"

namespace shardstep {

struct Wave {
  Batch batch;
  std::size_t begin;  // Its matrices in the plan.
  std::size_t end;
  bool padded;  // Scratch must be cleared before they are packed.
  // Where its scratch starts. Past zero, it runs together with the wave before it.
  std::int64_t origin = 0;
};

struct MuonPlan {
  // Where a matrix lies in its wave's scratch.
  struct Place {
    std::size_t job;
    std::int64_t origin;
    std::int64_t pitch;
  };

  std::vector<Place> matrices;
  std::vector<Wave> waves;
  std::int64_t scratch_elements = 0;
};

// Plans the jobs at the `chosen` places. Scratch stays within `budget` elements, unless one matrix
// alone needs more.
MuonPlan plan_muon(std::span<const Job> jobs, std::span<const std::size_t> chosen,
                   std::int64_t budget);

}  // namespace shardstep
