// The guarded step: unscale, check, clip and update every group with one call.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "shardstep/guard.hpp"
#include "shardstep/offload.hpp"
#include "shardstep/rules.hpp"
#include "shardstep/shard.hpp"
#include "shardstep/tensor.hpp"

namespace shardstep {

class Engine;
class Optimizer;
class ParamTable;

namespace detail {

// What the torch adapter needs of a parameter.
struct Handling {
  // Its group's rule passes it over. Its weight is never looked at.
  bool frozen = false;
  // It has a gradient of its own, so it is refused if it repeats an earlier tensor.
  bool distinct = false;
  // Its name is only its place in a group, which means nothing to ranks with other parameters.
  bool unnamed = false;
  // This rank has no gradient of its own, and is given what the others' add up to. If no rank has
  // one, the parameter is left alone.
  bool stand_in = false;
};

Engine& engine_of(const Optimizer& optimizer);
ParamTable& params_of(const Optimizer& optimizer);
// Whether the rules would leave the optimizer's structure as it is.
bool fits(const Optimizer& optimizer, const std::vector<Rule>& rules);
// Makes the next `regroup`, `refresh` or `resume` collective, for a change on other ranks only.
void expect_change(Optimizer& optimizer);
// Whether a graph holds a step with the present state.
bool in_graph(const Optimizer& optimizer);
// See Optimizer::set_defined.
bool is_defined(const Optimizer& optimizer);

}  // namespace detail

// A parameter's state under torch's keys: "step" (a float64), "exp_avg", "exp_avg_sq",
// "max_exp_avg_sq" and "momentum_buffer". bfloat16 weights add "master_remainder", or
// "master_remainder8" under 24 master bits, and float16 weights "master". "packed_moments" is uint8
// with a last axis of 2. NorMuon's "neuron_variance" has a value for each line, and is whole on
// every rank.
using State = std::map<std::string, Tensor>;

struct Parameter {
  std::string name;
  Tensor weight;  // Dense, in any stride order. Updated where it lies.
  // State to go on from. An entry that has the right device, dtype and layout is used in place,
  // another is copied or converted from its format, and a missing one starts fresh.
  State state{};
  // Set if `weight` is this rank's shard. Its gradient has its shape, and is not summed again.
  std::optional<Part> part{};
  // Under ZeRO, the elements that `state` covers, if not all. It moves to the ranks that need it.
  std::optional<std::pair<std::int64_t, std::int64_t>> state_interval{};
  detail::Handling handling{};
};

struct Group {
  std::vector<Parameter> parameters;
  Rule rule{};
};

struct Ranks {
  // With one, the constructor and `step` are collective, and the guard decides for all ranks. The
  // gradient of a shard, or under ZeRO, counts as zero on the ranks that lack it.
  //
  // Without ZeRO the ranks may list different parameters, in any order and groups. The same name is
  // the same parameter, and its distinct parts must tile it. Ranks with the same part are replicas.
  std::optional<Communicator> comm{};
  // Every rank gives whole weights and its own gradients, and keeps state for a part of them. The
  // constructor broadcasts rank 0's weights, and `accumulate` is collective too.
  bool zero = false;
};

// What a micro-batch's loss was summed over: a number, or one int32 or int64 element.
using Count = std::variant<std::int64_t, TensorView>;

struct Window {
  std::int64_t count;  // Over all ranks.
  std::int64_t micro_batches;
};

// What a run has reached, besides its options and tensors.
struct Progress {
  SkipCounts skips{};
  // Its count is negative if one from the device was, and the step will then be skipped.
  std::optional<Window> window{};
  // The parameters for which this rank has added a gradient to the window.
  std::vector<std::string> pending{};
  DynamicScale scale{};
  std::vector<double> recent_norms{};  // What spike_sigmas compares with, the oldest first.
};

struct StepOptions {
  bool skip = false;
  Stream stream{};
  // Called while the device measures the gradients, so that the caller's own checks cost no time.
  // It may throw, which calls the step off with nothing written. It must not use the optimizer.
  std::function<void()> confirm{};
  // Empty, or for each group: one float32 or float64 element on the weights' device, which is read
  // in place of the rule's lr when the step runs. A rate that would be refused skips the step as
  // kNonFinite.
  std::span<const std::optional<TensorView>> rates{};
  // One bool on the weights' device, which is read when the step runs, and acts as `skip` does.
  std::optional<TensorView> skip_if{};
  // As `rates`, for weight_decay and for Muon's momentum.
  std::span<const std::optional<TensorView>> weight_decays{};
  std::span<const std::optional<TensorView>> momenta{};
  // Ranks outside the optimizer's communicator whose gradients have been averaged with this rank's,
  // as under DDP. The step is collective over them: all skip if one would, and all clip by the
  // largest of their norms. Their parameters are not compared, and no gradient travels.
  std::optional<Communicator> peers{};
};

// One gradient or none for each parameter, in the order that the groups list them.
using Gradients = std::span<const std::optional<TensorView>>;

namespace detail {

// The constructor's checks, among the ranks too, without its memory. Not for ZeRO.
void rehearse(std::vector<Group> groups, const GuardOptions& guard, Stream stream,
              const Ranks& ranks);
// The guard's part of Optimizer::progress, which a call that was cut short leaves defined.
Progress counters(Optimizer& optimizer);
// Waits for the last step or accumulate.
void wait(const Optimizer& optimizer);

// A gradient that a backward pass has just made. The optimizer may write it.
struct Outgoing {
  std::string name;
  Tensor gradient;
  std::optional<TensorView> onto;  // An earlier result of send_gradient, to add it to.
};

// Under Offload::kAll, starts a gradient's copy to host memory, and measures it on its way. Returns
// a tensor of the weights' device that lies there, or nothing if the gradient cannot be taken. The
// next step trusts the measure if it is given that tensor.
std::optional<Tensor> send_gradient(Optimizer& optimizer, const Outgoing& outgoing, Stream stream);
// Makes `stream` wait for those copies, as a step does.
void land_gradients(Optimizer& optimizer, Stream stream);
// The gradients that were sent may have been changed since.
void forget_measures(Optimizer& optimizer);

// Refuses what Optimizer::resume would, of values that no run can have reached.
void check_progress(std::string_view call, const GuardOptions& guard, const Progress& progress);

}  // namespace detail

// An optimizer may move between threads, one call at a time. Its destructor waits for its last
// step. One tensor listed twice is stepped once, under its first name and group.
class Optimizer {
 public:
  // Under offload, it throws OutOfMemoryError before it takes any memory if the host has too
  // little.
  explicit Optimizer(std::vector<Group> groups, const GuardOptions& guard = {}, Stream stream = {},
                     const Ranks& ranks = {}, Offload offload = Offload::kNone,
                     detail::Lender lender = {});
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  ~Optimizer();

  // Checks every option and gradient, queues the step on the stream behind the previous one, and
  // returns. It waits only under NonFinite::kError, when eight steps are already queued, or when
  // a rule has changed its structure.
  // Gradients are only read, and their memory must stay valid in stream order.
  //
  // A stream that is being captured gets a step with these addresses and options, which may be
  // replayed while the optimizer lives. That needs kSkip, and no communicator, open window or
  // offload.
  Report step(Gradients gradients, const StepOptions& options = {});
  Report step(const NamedGradients& gradients, const StepOptions& options = {});
  // Adds gradients to the window's float32 sums. The next step, which then takes no gradients,
  // applies the sums over the loss scale and the total count, and closes the window.
  void accumulate(Gradients gradients, const Count& count = 1, Stream stream = {});
  void accumulate(const NamedGradients& gradients, const Count& count = 1, Stream stream = {});
  bool window_open() const;
  // Waits for the last accumulate.
  std::optional<Window> window() const;

  // Also set by a step that threw NonFiniteError.
  const std::optional<Report>& last_report() const { return last_report_; }

  // Both may be changed between steps, and are checked by the next one.
  GuardOptions& guard() { return guard_; }
  Rule& rule(std::size_t group) { return rules_.at(group); }

  // Points the parameters, in listing order, at other memory of the same shape, dtype and device.
  void rebind(std::vector<Tensor> weights, Stream stream = {});
  // Replaces every group. The skip counts stay; state carries over through Parameter::state.
  // Collective if names, shapes, dtypes or algorithms change, or the number of groups.
  void regroup(std::vector<Group> groups, Stream stream = {});

  // Live, row-major views: flat under ZeRO and for a shard, and empty for a frozen parameter.
  // Under offload they are CPU tensors, whose `order_before` waits for the last step.
  const State& state(const std::string& name) const;
  // The elements that this rank keeps state for. Those of a box are counted within it.
  std::pair<std::int64_t, std::int64_t> interval(const std::string& name) const;

  // These four wait for the last step.
  SkipCounts skip_counts();
  void set_skip_counts(const SkipCounts& counts, Stream stream = {});
  DynamicScale dynamic_scale();
  void set_dynamic_scale(const DynamicScale& scale, Stream stream = {});
  // A live float32 scalar with the dynamic scale, to multiply the loss by. It does not wait.
  Tensor dynamic_scale_view() const;

  // To save a run: refresh, check_options, then copy the weights, `state`, `progress` and
  // `pending`. To go on with it, on any ranks: resume, then write those tensors.

  // Gives the state the entries that the rules need, as the next step would. Collective if so.
  void refresh(Stream stream = {});
  // Throws if the next step would refuse an option.
  void check_options() const;
  // The names that are stepped: neither frozen nor a repeat.
  std::vector<std::string> trained() const;
  // Waits for the last step or accumulate.
  Progress progress();
  // A flat, live view of the window's sums over this rank's interval. Under ZeRO they include the
  // other ranks' gradients, so a parameter is pending if it is on any rank.
  Tensor pending(const std::string& name, Stream stream = {});
  // Takes up all three, or throws and stays as it was. Any open window is dropped, and the new
  // one's sums are zero. Collective, with the same arguments on every rank.
  void resume(std::vector<Rule> rules, const GuardOptions& guard, const Progress& progress,
              Stream stream = {});
  // A step or accumulate that fails between two writes leaves weights and state undefined, and
  // until `resume` those calls and `progress` throw. This tells of the caller's own writing.
  void set_defined(bool defined);

  // Told of the 1st, 10th, 100th... bad step in a row, from inside a later call of step or
  // skip_counts and at most eight steps late. By default it prints to standard error.
  void on_warning(std::function<void(const std::string&)> handler);

 private:
  friend Engine& detail::engine_of(const Optimizer&);
  friend void detail::expect_change(Optimizer&);

  std::unique_ptr<Engine> successor(std::string_view call, std::vector<Group> groups,
                                    Stream stream);
  void refit(std::string_view call, Stream stream);
  void adopt(std::unique_ptr<Engine> engine);
  void deliver_warnings();

  GuardOptions guard_;
  std::vector<Rule> rules_;
  std::unique_ptr<Engine> engine_;
  std::vector<std::unique_ptr<Engine>> in_graphs_;  // Earlier ones, which may still be replayed.
  bool change_expected_ = false;
  std::optional<Report> last_report_;
  std::vector<std::string> warnings_;
  std::function<void(const std::string&)> warn_;
};

}  // namespace shardstep
