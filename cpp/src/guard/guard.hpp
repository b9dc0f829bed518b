// Measures a step's gradients and decides on it, on the device and alike on all ranks.
#pragma once

#include <memory>
#include <optional>

#include "base/norms.hpp"
#include "guard/guard_reducer.hpp"
#include "guard/guard_state.hpp"
#include "guard/step_queue.hpp"
#include "params/step_tables.hpp"

namespace shardstep {

// What the parts of one step share.
struct StepContext {
  const GuardOptions& guard;
  const StepOptions& options;
  StepTables& tables;
  const StepQueue::Slot& slot;
  Staging& staging;
  bool captured;  // It goes into a CUDA graph, and writes nothing now.
};

class Guard {
 public:
  // Goes on with the counters of `previous`, if there is one.
  Guard(const ParamTable& params, const Catalog& catalog, const Ranks& ranks, const Guard* previous,
        Stream stream);

  const std::shared_ptr<GuardState>& state() const { return state_; }
  std::int64_t staging_bytes() const { return reducer_ ? reducer_->staging_bytes() : 0; }
  // What stands in for a gradient that this rank lacks.
  View absent() const { return reducer_ ? reducer_->zeros() : View{}; }
  Chunks chunks() const { return norms_.chunks().all(); }  // Of every row.

  // Only reads. It adds the dynamic scale to `unscale`, if there is one.
  void measure(const StepContext& step, Unscale& unscale) const;
  // Collective, and the step's first write. Returns false if the host knows of a skip already.
  bool decide(const StepContext& step, Unscale unscale, const std::vector<Presence>& presence);

 private:
  Device device_;
  Backend* backend_;
  Norms norms_;
  std::optional<GuardReducer> reducer_;  // With a communicator.
  DeviceArray<Vote> vote_;
  std::shared_ptr<GuardState> state_;
};

}  // namespace shardstep
