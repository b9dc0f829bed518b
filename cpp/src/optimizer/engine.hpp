// The step for one fixed structure: these tensors, under these algorithms, as these matrices.
// Rates and addresses may change under an engine; anything else takes a new one.
#pragma once

#include <deque>
#include <memory>
#include <string_view>
#include <vector>

#include "guard/guard_reducer.hpp"
#include "guard/guard_state.hpp"
#include "guard/step_queue.hpp"
#include "optimizer/grad_accumulator.hpp"
#include "optimizer/step_plan.hpp"
#include "optimizer/step_tables.hpp"
#include "rules/muon/updater.hpp"

namespace shardstep {

inline constexpr std::string_view kUndefined =
    "an earlier call was cut short while it wrote, so weights and state are undefined; "
    "expected them to be loaded again";

class Engine : NonCopyable {
 public:
  // Collective, unless `previous` had the same layout.
  static std::unique_ptr<Engine> make(Request request, const Engine* previous);
  Engine(std::string_view call, StepPlan&& plan, const Engine* previous, Stream stream);
  ~Engine();

  const ParamTable& params() const { return params_; }
  const Ranks& ranks() const { return ranks_; }
  const State& state(std::size_t entry) const { return states_[entry]; }
  // The groups with their present weights and state, to build a successor from.
  std::vector<Group> snapshot() const;

  bool fits(const std::vector<Rule>& rules) const;
  // Takes the weights of `groups`, unless that changes which tensors repeat others.
  bool rebind(const std::vector<Group>& groups);

  void check_rules(std::string_view call, const std::vector<Rule>& rules);
  // A step is two calls. `check` queues nothing. `launch` starts to read the gradients, makes the
  // checks that only writing needs, and goes on. The gradients must live until it has returned.
  void check(const std::vector<Rule>& rules, const GuardOptions& guard, Gradients gradients,
             const StepOptions& options);
  std::shared_ptr<Report::Outcome> launch(const GuardOptions& guard, const StepOptions& options);

  void accumulate(Gradients gradients, const Count& count, const GuardOptions& guard,
                  Stream stream);
  std::int64_t micro_batches() const { return sums_ ? sums_->micro_batches : 0; }
  // Negative if a count from the device was.
  std::int64_t window_count() const;
  bool has_pending(std::size_t entry) const { return sums_->present(entry); }
  Tensor pending(std::size_t entry, Stream stream);
  // Closes the window, or opens one whose sums are zero. Waits.
  void set_window(const std::optional<Window>& window, std::vector<bool> pending,
                  const GuardOptions& guard, Stream stream);

  StepQueue& queue() { return queue_; }
  Counters counters();
  void set_counters(const Counters& counters, Stream stream);
  Tensor scale_view() const;
  bool defined() const { return guard_state_->defined; }
  void set_defined(bool defined) { guard_state_->defined = defined; }
  // Whether a graph holds one of its steps.
  bool captured() const { return !captures_.empty(); }

 private:
  // A graph's own tables and slot, which no other step may change.
  struct Capture {
    StepTables tables;
    StepQueue queue;
  };

  std::shared_ptr<GuardState> guard_state_after(const Engine* previous, Stream stream) const;
  void start_zero(Stream stream);
  void claim_tensors();
  void need_sums(Stream stream);
  void check_call(std::string_view call, const GuardOptions& guard) const;
  void check_capture(const GuardOptions& guard) const;
  void take_rates(const StepOptions& options);
  // Orders `stream` behind the previous call, and takes a slot.
  const StepQueue::Slot& begin(Stream stream);
  void end_without_step(Stream stream);
  void confirm(const StepOptions& options) const;
  // Points the table at the gradients that the step is to apply, and sets `present_`.
  Unscale stage_gradients(StepTables& tables, const GuardOptions& guard, Staging& staging,
                          Stream stream);
  Unscale measure(StepTables& tables, const GuardOptions& guard, Staging& staging, Stream stream);
  // Returns false if the host already knows that the step is skipped.
  bool decide(StepTables& tables, const StepQueue::Slot& slot, const GuardOptions& guard,
              const StepOptions& options, Unscale unscale, Staging& staging);
  void update(const Tables& tables, Stream stream);
  std::shared_ptr<Report::Outcome> capture(const GuardOptions& guard, const StepOptions& options);

  std::vector<Group> groups_;
  ParamTable params_;
  Ranks ranks_;
  Agreement agreement_;
  std::vector<double> lr_scales_;  // Each group's largest.
  Backend* backend_;
  std::vector<State> states_;
  StepTables tables_;
  Norms norms_;
  ChunkList adamw_chunks_;
  MuonUpdater muon_;
  std::unique_ptr<GuardReducer> reducer_;  // With a communicator.
  std::shared_ptr<const Zero> zero_;
  std::shared_ptr<GradAccumulator> sums_;  // Under ZeRO, or from the first window on.
  std::shared_ptr<GuardState> guard_state_;
  std::shared_ptr<Event> last_step_;  // The guard state's.
  StepQueue queue_;
  std::deque<Capture> captures_;
  std::optional<Stream> last_stream_;

  // Passed from check to launch.
  bool capturing_ = false;
  std::vector<RuleRow> rule_rows_;
  std::vector<const TensorView*> gradients_;
  std::vector<bool> present_;
};

}  // namespace shardstep
