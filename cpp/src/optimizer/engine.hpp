// The step for one fixed structure: these tensors, under these algorithms, as these matrices.
// Rates and addresses may change under an engine; anything else takes a new one.
#pragma once

#include <deque>
#include <memory>
#include <string_view>
#include <vector>

#include "guard/norm_tracker.hpp"
#include "offload/gradient_sink.hpp"
#include "optimizer/gradient_source.hpp"
#include "optimizer/step_plan.hpp"

namespace shardstep {

inline constexpr std::string_view kUndefined =
    "an earlier call was cut short while it wrote, so weights and state are undefined; "
    "expected them to be loaded again";

// It puts the work of its parts in order, and orders streams around them.
class Engine : NonCopyable {
 public:
  // Collective, unless `previous` had the same layout.
  static std::unique_ptr<Engine> make(Request request, const Engine* previous);
  Engine(StepPlan&& plan, const Engine* previous, Stream stream);
  ~Engine();

  ParamTable& params() { return plan_.params; }
  const Ranks& ranks() const { return plan_.ranks; }
  const Memory& memory() const { return plan_.memory; }
  GradientSource& gradients() { return gradients_; }
  GuardState& guard_state() const { return *guard_.state(); }
  StepQueue& queue() { return queue_; }
  // Whether a graph holds one of its steps.
  bool captured() const { return !captures_.empty(); }

  // Takes the weights of `groups`, unless that changes which tensors repeat others.
  bool rebind(const std::vector<Group>& groups);
  void check_rules(std::string_view call, const std::vector<Rule>& rules);

  // Takes the next step's scratch now, which `launch` would do.
  void prepare(Stream stream);

  // A step is two calls. `check` queues nothing. `launch` starts to read the gradients, takes the
  // scratch, makes the checks that only writing needs, and goes on. The gradients must live until
  // it has returned.
  void check(const std::vector<Rule>& rules, const GuardOptions& guard, Gradients gradients,
             const StepOptions& options);
  std::shared_ptr<Report::Outcome> launch(const GuardOptions& guard, const StepOptions& options);
  void accumulate(Gradients gradients, const Count& count, const GuardOptions& guard,
                  Stream stream);

  // See detail::send_gradient, and the two after it.
  std::optional<Tensor> send_gradient(const detail::Outgoing& outgoing, const GuardOptions& guard,
                                      Stream stream);
  void land_gradients(Stream stream);
  void forget_measures() { guard_.forget_measures(); }

  // Waits for the last step or accumulation, and throws if a communicator has failed.
  void wait() const;
  // Tensors whose readers wait for the steps: a window's sums, and the dynamic scale.
  Tensor pending(const Param& param, Stream stream);
  Tensor scale_view() const;

 private:
  // A graph's own tables and slot, which no other step may change.
  struct Capture {
    StepTables tables;
    StepQueue queue;
  };

  const std::shared_ptr<Event>& last_step() const { return guard_state().last_step(); }
  Tensor claim(Tensor tensor) const;
  void claim_tensors() const;
  void check_usable(std::string_view call) const;
  void finish();
  void take_scheduled(const char* key, Scheduled RuleRow::* option,
                      std::span<const std::optional<TensorView>> values);
  // Orders `stream` behind the previous call, and takes a slot.
  const StepQueue::Slot& begin(Stream stream);
  void end_without_step(Stream stream);
  // Whether a step may start before it is confirmed: not once other ranks or a graph are involved.
  bool can_call_off() const { return !ranks().comm && !capturing_; }
  void get_ready(const StepOptions& options);
  void check_same_call(std::string_view call, Stream stream) const;
  bool zero_rates(const StepOptions& options) const;
  void update(const StepContext& step);
  void run(const StepContext& step);
  std::shared_ptr<Report::Outcome> capture(const GuardOptions& guard, const StepOptions& options);

  StepPlan plan_;
  Backend* backend_;
  StepTables tables_;
  GradientSource gradients_;
  Guard guard_;
  NormTracker tracker_;
  Conveyor conveyor_;
  std::shared_ptr<GradientSink> sink_;                                      // Under Offload::kAll.
  std::vector<std::pair<std::string, std::unique_ptr<Updater>>> updaters_;  // With their phases.
  StepQueue::Watches watches_;
  StepQueue queue_;
  std::deque<Capture> captures_;
  std::optional<Stream> last_stream_;
  // Passed from check to launch.
  bool capturing_ = false;
  std::vector<RuleRow> rule_rows_;
};

}  // namespace shardstep
