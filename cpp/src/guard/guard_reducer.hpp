// Combines every rank's measurements, so that each makes the same decision.
#pragma once

#include "base/table.hpp"
#include "comm/traffic.hpp"
#include "params/param_table.hpp"

namespace shardstep {

// What one rank knows of a step.
struct LocalStats {
  const Magnitude* magnitudes;
  const std::vector<bool>& present;
  const std::int64_t* count;  // Of the open window, if any.
  bool skip;
};

class GuardReducer {
 public:
  GuardReducer(const ParamTable& params, const Ranks& ranks, Stream stream);

  static Traffic traffic(std::int64_t tensors, int world_size);

  // What stands in for a gradient that this rank lacks and another may have.
  View zeros() const { return {.data = endless_.data() + 1, .axes = endless_.data(), .rank = 1}; }
  std::int64_t staging_bytes() const { return flags_.bytes(); }

  ReducedStats combine(const LocalStats& own, Staging& staging, Stream stream);

 private:
  Device device_;
  Backend* backend_;
  std::vector<Communicator> comms_;  // That of the shards, then that of the replicas, if any.
  std::vector<bool> whole_;
  Table<StatFlag> flags_;
  DeviceArray<std::int64_t> reduced_;
  DeviceArray<Axis> endless_;  // An axis of stride zero, then some zero bytes.
};

}  // namespace shardstep
