// What a sharded step would hold, send and compute, from its plans alone. This serves the
// benchmarks, and is not part of the lasting API.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardstep/optimizer.hpp"

namespace shardstep::detail {

struct Planned {
  Shape shape;
  DType dtype;
  Rule rule;
  // Each rank's box, on a mesh. Tensors that are cut alike should share the list.
  std::shared_ptr<const std::vector<Box>> boxes{};
};

// The vectors have one value for each rank.
struct CostEstimate {
  std::vector<std::int64_t> elements;
  std::vector<std::int64_t> state_bytes;
  std::vector<std::int64_t> bytes_sent;
  std::vector<double> work;  // Muon's operations.
  double largest_work = 0;   // Of one matrix.
  std::int64_t calls = 0;
};

// Under ZeRO, or else with every tensor in its boxes or in a FlatLayout. Each rule has one group.
CostEstimate forecast(const std::vector<Planned>& tensors, int world_size, bool zero);

}  // namespace shardstep::detail
