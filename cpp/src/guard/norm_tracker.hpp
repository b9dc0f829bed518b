// Collects the norms of a step's updates and weights, over all ranks, for its report.
#pragma once

#include <optional>

#include "base/table.hpp"
#include "params/catalog.hpp"

namespace shardstep {

class NormTracker {
 public:
  NormTracker(const ParamTable& params, const Catalog& catalog, std::optional<Communicator> comm,
              Stream stream);

  // Returns where the update kernels are to add.
  Tracking begin(Stream stream) const;
  // Collective. `idle` has the chunks of all rows, if some may have been left alone.
  void end(const Tables& tables, Chunks idle, Change* shown, Stream stream) const;

 private:
  Device device_;
  Backend* backend_;
  std::optional<Communicator> comm_;
  DeviceArray<std::int32_t> places_;
  // For each of the catalog's entries. One more takes the replicas that another rank counts.
  DeviceArray<Change> totals_;
};

}  // namespace shardstep
