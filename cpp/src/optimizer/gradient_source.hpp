// Where a step's gradients come from: the caller's tensors, an open window, or ZeRO's reduction.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "guard/guard.hpp"
#include "optimizer/grad_accumulator.hpp"

namespace shardstep {

class GradientSource {
 public:
  // `params` outlives it. It shares the window of `previous`, which has the same layout, if given.
  GradientSource(const ParamTable& params, const Ranks& ranks, Memory memory,
                 const GradientSource* previous, Stream stream);

  // Checks a call's gradients and loss scale. The gradients must live until the call has ended.
  void take(std::string_view call, Gradients gradients, const GuardOptions& guard);
  // A step takes none while a window is open.
  void refuse_beside_window() const;
  void check_apart_from_weights() const { params_->check_apart_from(given_); }

  // Points the tables at what the step is to apply, with `absent` for what is missing.
  Unscale stage(const StepContext& step, const View& absent);
  const std::vector<Presence>& presence() const { return presence_; }
  // Closes the window. Under ZeRO it hands each rank's new weights to all.
  void end_step(const StepContext& step);

  // Adds what was taken to the window, whose sums must exist.
  void accumulate(StepTables& tables, Staging& staging, const Count& count,
                  const GuardOptions& guard, Stream stream);
  std::int64_t micro_batches() const { return sums_ ? sums_->micro_batches : 0; }
  // Allocates them on first use.
  const std::shared_ptr<GradAccumulator>& sums(Stream stream = {});
  // Closes the window, or opens one whose sums are zero. No step may be running.
  void set_window(const std::optional<Window>& window, const std::vector<bool>& pending,
                  const GuardOptions& guard, Stream stream);

 private:
  const ParamTable* params_;
  Memory memory_;
  std::shared_ptr<const Zero> zero_;
  std::shared_ptr<GradAccumulator> sums_;
  // Where ZeRO's reduction lands outside a window: the same sums, unless those are offloaded.
  std::shared_ptr<GradAccumulator> reduced_;
  std::vector<const TensorView*> given_;
  std::vector<Presence> presence_;  // Of those given, and then of what is staged.
};

}  // namespace shardstep
