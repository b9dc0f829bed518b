// Combines every rank's measurements, so that each makes the same decision.
#pragma once

#include "base/table.hpp"
#include "comm/traffic.hpp"
#include "params/catalog.hpp"
#include "params/step_tables.hpp"

namespace shardstep {

// What one rank knows of a step.
struct LocalStats {
  const Magnitude* magnitudes;
  const std::vector<Presence>& presence;
  const StepTables& tables;  // With the groups' options.
  const GuardOptions& guard;
  const std::int64_t* count;  // Of the open window, if any.
  bool skip;
  const std::uint8_t* skip_if;  // On the device, if anywhere.
  const NormHistory* history;   // Likewise.
};

class GuardReducer {
 public:
  GuardReducer(const ParamTable& params, const Catalog& catalog, Communicator comm, Stream stream);

  static Traffic traffic(const Catalog& catalog, int world_size);

  // What stands in for a gradient that this rank lacks and another may have.
  View zeros() const { return {.data = endless_.data() + 1, .axes = endless_.data(), .rank = 1}; }
  std::int64_t staging_bytes() const { return presence_.bytes() + told_.bytes(); }

  ReducedStats combine(const LocalStats& own, Staging& staging, Stream stream);

 private:
  // Sets a pair to a digest of the values.
  void tell(int pair, std::initializer_list<double> values);

  Device device_;
  Backend* backend_;
  Communicator comm_;
  std::vector<int> groups_;  // For each of the catalog's shared options: this rank's group, or -1.
  DeviceArray<StatRow> rows_;
  ReducedStats layout_;
  Table<Presence> presence_;
  Table<std::int64_t> told_;
  DeviceArray<std::int64_t> reduced_;
  DeviceArray<Axis> endless_;  // An axis of stride zero, then some zero bytes.
};

}  // namespace shardstep
