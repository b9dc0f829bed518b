// The handle under both shardstep.Optimizer and the torch adapter.
#include <algorithm>
#include <atomic>
#include <deque>

#include "groups.hpp"
#include "options.hpp"

namespace shardstep::python {
namespace {

using py::literals::operator""_a;
using Use = Importer::Use;
using Change = Listing::Change;

using RanksSpec = std::tuple<std::optional<Communicator>, bool, std::optional<Communicator>>;
using ScaleSpec = std::pair<float, std::int32_t>;
// The skip counts, the window's count and micro-batches, the names that are pending, and the
// dynamic scale with its good steps.
using ProgressSpec = std::tuple<Pair, std::optional<Pair>, std::vector<std::string>, ScaleSpec>;

RuleSpec without_rate(const RuleSpec& spec) {
  py::dict options = spec.second.attr("copy")();
  options["lr"] = 0;
  return {spec.first, options};
}

std::optional<Pair> pair_of(const std::optional<Window>& window) {
  return window ? std::optional(Pair{window->count, window->micro_batches}) : std::nullopt;
}

// The GIL is released inside a call, so it does not keep a second thread out.
class Turn {
 public:
  explicit Turn(std::atomic<bool>& busy) : busy_(&busy) {
    if (busy.exchange(true))
      throw Error("the optimizer is in use by another call, expected one at a time");
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { *busy_ = false; }

 private:
  std::atomic<bool>* busy_;
};

class OptimizerHandle {
 public:
  // Unless it owns the weights, every step must be shown them again.
  OptimizerHandle(const std::vector<GroupSpec>& groups, const py::dict& guard,
                  const RanksSpec& spec, bool owns_weights, const py::object& stream)
      : owns_weights_(owns_weights) {
    const Ranks ranks{std::get<0>(spec), std::get<1>(spec), std::get<2>(spec)};
    const GuardOptions options =
        refusing(ranks.comm, [&] { return guard_from("Optimizer", guard); });
    install(refusing(ranks.comm, [&] { return convert(groups, owns_weights_, stream); }),
            [&](std::vector<Group> built, Stream on) {
              optimizer_ = std::make_unique<Optimizer>(std::move(built), options, on, ranks);
            });
    optimizer_->on_warning([this](const std::string& message) { warnings_.push_back(message); });
  }

  void regroup(const std::vector<GroupSpec>& groups, const py::object& stream) {
    const Turn turn(busy_);
    install(convert(groups, owns_weights_, stream), [&](std::vector<Group> built, Stream on) {
      optimizer_->regroup(std::move(built), on);
    });
  }

  // Returns false, having done nothing, if a weight has changed its shape, dtype or device.
  bool step(const std::vector<RuleSpec>& rules, const py::dict& guard, const py::list& gradients,
            const std::optional<py::list>& weights, bool skip, const py::object& stream) {
    const Turn turn(busy_);
    Importer importer("step", stream);
    if (!weights && !owns_weights_) throw ValueError("step: expected to be shown the weights");
    if (!open(rules, guard, weights, importer)) return false;
    listing_.borrow(gradients, importer, Use::kRead, views_);
    launch(importer, {.skip = skip});
    return true;
  }

  // The same step, started as early as can be: the device measures the gradients while `confirm`
  // is asked and the weights are looked at. Returns false, having done nothing, if anything at all
  // is out of the ordinary, and leaves it to `step` to say what.
  bool step_early(const std::vector<RuleSpec>& rules, const py::dict& guard,
                  const py::list& gradients, const py::list& weights, bool skip,
                  const py::object& stream, const py::function& confirm) {
    const Turn turn(busy_);
    Importer importer("step", stream);
    bool confirmed = false;
    const auto check_the_rest = [&] {
      const py::gil_scoped_acquire gil;
      const auto negated = [&](py::handle gradient) { return importer.negated(gradient); };
      confirmed = confirm().cast<bool>() && listing_.compare(weights, importer) == Change::kNone &&
                  std::none_of(gradients.begin(), gradients.end(), negated);
      if (!confirmed) throw Error("step: called off");
    };
    try {
      open(rules, guard, std::nullopt, importer);
      listing_.borrow(gradients, importer, Use::kPeek, views_);
      launch(importer, {.skip = skip, .confirm = check_the_rest});
    } catch (const Error&) {
      if (confirmed) throw;
    }
    return confirmed;
  }

  // Returns false as `step` does.
  bool accumulate(const std::vector<RuleSpec>& rules, const py::dict& guard,
                  const py::list& gradients, const std::optional<py::list>& weights,
                  const py::object& count, const py::object& stream) {
    const Turn turn(busy_);
    Importer importer("accumulate", stream);
    if (!open(rules, guard, weights, importer)) return false;
    listing_.borrow(gradients, importer, Use::kRead, views_);
    const Count value = py::isinstance<py::int_>(count)
                            ? Count(count.cast<std::int64_t>())
                            : importer.borrow(count, {"count"}, Use::kRead);
    const Stream on = importer.stream();
    without_gil([&] { optimizer_->accumulate(views_, value, on); });
    in_use_ = importer.in_use(device(), on);
    return true;
  }

  // Returns false as `step` does.
  bool refresh(const std::string& call, const std::vector<RuleSpec>& rules, const py::dict& guard,
               const std::optional<py::list>& weights, const py::object& stream) {
    const Turn turn(busy_);
    Importer importer(call.c_str(), stream);
    if (!open(rules, guard, weights, importer)) return false;
    const Stream on = importer.stream();
    without_gil([&] { optimizer_->refresh(on); });
    return true;
  }

  void check_options() const { optimizer_->check_options(); }
  void set_defined(bool defined) { optimizer_->set_defined(defined); }
  std::vector<std::string> trained() const { return optimizer_->trained(); }

  ProgressSpec progress() {
    const Turn turn(busy_);
    const auto [skips, window, pending, scale] =
        without_gil([&] { return optimizer_->progress(); });
    return {{skips.total, skips.bad_in_a_row},
            pair_of(window),
            pending,
            {scale.scale, scale.good_steps}};
  }

  TensorHandle pending(const std::string& name) {
    const Turn turn(busy_);
    return {without_gil([&] { return optimizer_->pending(name); }), producer_};
  }

  void resume(const std::vector<RuleSpec>& specs, const py::dict& guard, const ProgressSpec& spec,
              const py::object& stream) {
    const Turn turn(busy_);
    Importer importer("load", stream);
    importer.streams().consult(producer_, device());
    std::vector<Rule> rules;
    rules.reserve(specs.size());
    for (const RuleSpec& rule : specs) rules.push_back(rule_from("load", rule, rules.size()));
    const GuardOptions options = guard_from("load", guard);
    const auto& [skips, window, pending, scale] = spec;
    Progress progress{.skips = {skips.first, skips.second},
                      .pending = pending,
                      .scale = {scale.first, scale.second}};
    if (window) progress.window = {window->first, window->second};
    const Stream on = importer.stream();
    without_gil([&] { optimizer_->resume(std::move(rules), options, progress, on); });
    optimizer_->set_defined(false);  // Until the caller has copied weights and state.
  }

  bool window_open() const { return optimizer_->window_open(); }

  std::optional<Pair> window() {
    const Turn turn(busy_);
    return pair_of(without_gil([&] { return optimizer_->window(); }));
  }

  Pair interval(const std::string& name) const { return optimizer_->interval(name); }

  IntervalSpec state_interval(const std::string& name) const {
    return detail::record_of(*optimizer_, name).state_interval;
  }

  // Replaces a frozen parameter's state.
  void keep(const std::string& name, const StateSpec& state, const IntervalSpec& interval) {
    const Turn turn(busy_);
    Importer importer("load", py::none());
    Parameter& record = detail::record_of(*optimizer_, name);
    if (!record.handling.frozen) throw ValueError("keep: expected a frozen parameter");
    record.state = state_from(name, state, importer);
    record.state_interval = interval;
  }

  // Importer::in_use, for the last step or accumulation.
  py::object take_in_use() { return std::exchange(in_use_, py::none()); }

  std::optional<Report> report() {
    const Turn turn(busy_);
    return optimizer_->last_report();
  }

  py::dict state(const std::string& name) {
    const Turn turn(busy_);
    py::dict state;
    for (const auto& [key, tensor] : optimizer_->state(name))
      state[py::str(key)] = TensorHandle{tensor, producer_};
    return state;
  }

  Pair skip_counts() {
    const Turn turn(busy_);
    const SkipCounts counts = without_gil([&] { return optimizer_->skip_counts(); });
    return {counts.total, counts.bad_in_a_row};
  }

  void set_skip_counts(std::int64_t total, std::int64_t bad_in_a_row) {
    const Turn turn(busy_);
    without_gil([&] { optimizer_->set_skip_counts({total, bad_in_a_row}); });
  }

  ScaleSpec dynamic_scale() {
    const Turn turn(busy_);
    const DynamicScale found = without_gil([&] { return optimizer_->dynamic_scale(); });
    return {found.scale, found.good_steps};
  }

  // Without one it starts afresh.
  void set_dynamic_scale(const std::optional<ScaleSpec>& spec) {
    const Turn turn(busy_);
    Importer importer("loss_scale", py::none());
    importer.streams().consult(producer_, device());
    const Stream on = importer.stream();
    without_gil([&] {
      optimizer_->set_dynamic_scale(spec ? DynamicScale{spec->first, spec->second} : DynamicScale{},
                                    on);
    });
  }

  TensorHandle dynamic_scale_view() {
    const Turn turn(busy_);
    return {optimizer_->dynamic_scale_view(), producer_};
  }

  std::vector<std::string> take_warnings() {
    if (busy_) return {};
    return std::exchange(warnings_, {});
  }

 private:
  Device device() const { return listing_.device(); }

  template <class Build>
  void install(Converted converted, Build build) {
    without_gil([&] { build(std::move(converted.groups), converted.stream); });
    listing_ = std::move(converted.listing);
    producer_ = converted.producer;
  }

  // How a call begins. Returns false as `step` does.
  bool open(const std::vector<RuleSpec>& rules, const py::dict& guard,
            const std::optional<py::list>& weights, Importer& importer) {
    importer.streams().consult(producer_, device());
    if (weights && !follow(*weights, importer)) return false;
    optimizer_->guard() = guard_from(importer.call(), guard);
    rates_.clear();
    for (std::size_t group = 0; group < rules.size(); ++group) {
      const std::optional<TensorView> rate = rate_for_graph(rules[group].second, importer);
      if (rate) {
        rates_.resize(rules.size());
        rates_[group] = rate;
      }
      optimizer_->rule(group) =
          rule_from(importer.call(), rate ? without_rate(rules[group]) : rules[group], group);
    }
    return true;
  }

  // Each replay is to read a rate that is a tensor. The step refuses one that is not on the GPU.
  std::optional<TensorView> rate_for_graph(const py::dict& options, Importer& importer) {
    const py::handle rate = PyDict_GetItemString(options.ptr(), "lr");
    if (!rate || PyFloat_Check(rate.ptr()) || !py::hasattr(rate, "__dlpack__") ||
        !is_capturing(device(), importer.streams().chosen())) {
      return std::nullopt;
    }
    return rates_in_graphs_.emplace_back(importer.own(rate, {"lr"}, Use::kRead).tensor).view();
  }

  void launch(Importer& importer, StepOptions options) {
    options.stream = importer.stream();
    options.rates = rates_;
    without_gil([&] { optimizer_->step(views_, options); });
    in_use_ = importer.in_use(device(), options.stream);
  }

  // Points the optimizer at the memory that the weights have now.
  bool follow(const py::list& weights, Importer& importer) {
    if (const Change change = listing_.compare(weights, importer); change != Change::kMemory)
      return change == Change::kNone;
    std::vector<Tensor> found = listing_.locate(weights, importer);
    const Stream on = importer.stream();
    without_gil([&] { optimizer_->rebind(found, on); });
    listing_.weights = std::move(found);
    return true;
  }

  bool owns_weights_;
  std::atomic<bool> busy_ = false;
  Listing listing_;
  Producer producer_;
  std::vector<std::optional<TensorView>> views_;
  std::vector<std::optional<TensorView>> rates_;
  std::deque<Tensor> rates_in_graphs_;
  std::vector<std::string> warnings_;
  py::object in_use_ = py::none();
  std::unique_ptr<Optimizer> optimizer_;
};

}  // namespace

void bind_optimizer(py::module_& module) {
  py::class_<OptimizerHandle>(module, "Optimizer")
      .def(py::init<const std::vector<GroupSpec>&, const py::dict&, const RanksSpec&, bool,
                    const py::object&>(),
           "groups"_a, "guard"_a, "ranks"_a, "owns_weights"_a, "stream"_a)
      .def("regroup", &OptimizerHandle::regroup, "groups"_a, "stream"_a)
      .def("step", &OptimizerHandle::step, "rules"_a, "guard"_a, "gradients"_a, "weights"_a,
           "skip"_a, "stream"_a)
      .def("step_early", &OptimizerHandle::step_early, "rules"_a, "guard"_a, "gradients"_a,
           "weights"_a, "skip"_a, "stream"_a, "confirm"_a)
      .def("accumulate", &OptimizerHandle::accumulate, "rules"_a, "guard"_a, "gradients"_a,
           "weights"_a, "count"_a, "stream"_a)
      .def("refresh", &OptimizerHandle::refresh, "call"_a, "rules"_a, "guard"_a, "weights"_a,
           "stream"_a)
      .def("check_options", &OptimizerHandle::check_options)
      .def("set_defined", &OptimizerHandle::set_defined, "defined"_a)
      .def("trained", &OptimizerHandle::trained)
      .def("progress", &OptimizerHandle::progress)
      .def("pending", &OptimizerHandle::pending, "name"_a)
      .def("resume", &OptimizerHandle::resume, "rules"_a, "guard"_a, "progress"_a, "stream"_a)
      .def("window_open", &OptimizerHandle::window_open)
      .def("window", &OptimizerHandle::window)
      .def("interval", &OptimizerHandle::interval, "name"_a)
      .def("state_interval", &OptimizerHandle::state_interval, "name"_a)
      .def("keep", &OptimizerHandle::keep, "name"_a, "state"_a, "interval"_a)
      .def("take_in_use", &OptimizerHandle::take_in_use)
      .def("report", &OptimizerHandle::report)
      .def("state", &OptimizerHandle::state, "name"_a)
      .def("skip_counts", &OptimizerHandle::skip_counts)
      .def("set_skip_counts", &OptimizerHandle::set_skip_counts, "total"_a, "bad_in_a_row"_a)
      .def("dynamic_scale", &OptimizerHandle::dynamic_scale)
      .def("set_dynamic_scale", &OptimizerHandle::set_dynamic_scale, "scale"_a)
      .def("dynamic_scale_view", &OptimizerHandle::dynamic_scale_view)
      .def("take_warnings", &OptimizerHandle::take_warnings)
      .def("__reduce__", [](const OptimizerHandle&) {
        throw TypeError("an Optimizer cannot be pickled or deep-copied; use save and load");
      });
}

}  // namespace shardstep::python
