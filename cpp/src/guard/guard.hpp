// Measures a step's gradients and decides on it, on the device and alike on all ranks.
#pragma once

#include <map>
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

  Chunks chunks_of(std::size_t row) const { return norms_.chunks().of_items(row, row + 1); }

  // Measures a row's `gradient` before the step, which will find the same values at `home`.
  void measure_ahead(std::size_t row, View gradient, void* home, const GuardOptions& guard,
                     Stream stream);
  // The gradients or the dynamic scale may have changed since.
  void forget_measures() { ahead_.clear(); }
  void forget_measure(std::size_t row) { ahead_.erase(row); }
  // Only reads. It adds the dynamic scale to `unscale`, if there is one.
  void measure(const StepContext& step, Unscale& unscale);
  // Collective, and the step's first write. Returns false if the host knows of a skip already.
  bool decide(const StepContext& step, Unscale unscale, const std::vector<Presence>& presence);

 private:
  struct Measured {
    View gradient;
    Unscale unscale;

    bool operator==(const Measured&) const = default;
  };

  const float* dynamic_scale(const GuardOptions& guard) const {
    return guard.dynamic_scale ? &state_->on_device()->scale.scale : nullptr;
  }

  Device device_;
  Backend* backend_;
  Norms norms_;
  std::map<std::size_t, Measured> ahead_;  // By row: what its partials are of.
  std::optional<GuardReducer> reducer_;    // With a communicator.
  DeviceArray<Vote> vote_;
  std::shared_ptr<GuardState> state_;
};

}  // namespace shardstep
