// The handle under both shardstep.Optimizer and the torch adapter.
#include <algorithm>
#include <map>
#include <mutex>

#include "groups.hpp"
#include "rules/registry.hpp"
#include "saved_guard.hpp"
#include "scheduled.hpp"

namespace shardstep::python {
namespace {

// The communicator, whether to use ZeRO, the device for a rank that trains nothing, and what to
// offload, as the number of an Offload.
using Layout = std::tuple<std::optional<Communicator>, bool, std::string, std::uint8_t>;
using Rules = std::vector<RuleSpec>;
// Its name, the rules, the guard's options, the weights unless the handle owns them, and the
// stream.
using Call = std::tuple<std::string, Rules, py::dict, std::optional<py::list>, py::object>;

std::vector<Rule> rules_from(const char* call, const Rules& specs) {
  std::vector<Rule> rules;
  for (const auto& [algorithm, options] : specs)
    rules.push_back(rule_from(call, algorithm, options, std::ssize(rules)));
  return rules;
}

void rehearse(const std::vector<GroupSpec>& groups, const py::dict& guard,
              const std::optional<Communicator>& comm) {
  const GuardOptions options = refusing(comm, [&] { return guard_from("Optimizer", guard); });
  Converted given = refusing(comm, [&] { return convert(groups, false, {}, py::none()); });
  without_gil([&] { detail::rehearse(std::move(given.groups), options, given.stream, {comm}); });
}

bool lies_at(const TensorView& view, const Tensor& tensor) {
  return view.data == tensor.data() && view.dtype == tensor.dtype() &&
         view.device == tensor.device() && std::ranges::equal(view.shape, tensor.shape());
}

// The GIL is released inside a call, so it does not keep a second thread out.
struct Turn {
  void lock() {
    if (busy.exchange(true))
      throw Error("the optimizer is in use by another call, expected one at a time");
  }
  void unlock() { busy = false; }

  std::atomic<bool> busy = false;
};

class Handle {
 public:
  // With `allocate`, as lender_from takes it, the handle only borrows weights and state, and every
  // step must be shown the weights again.
  Handle(const std::vector<GroupSpec>& groups, const py::dict& guard, const Layout& spec,
         const py::object& allocate, const py::object& stream)
      : owns_weights_(allocate.is_none()),
        lender_(lender_from(allocate)),
        comm_(std::get<0>(spec)),
        idle_(parse_device(std::get<2>(spec))),
        offload_(static_cast<Offload>(std::get<3>(spec))) {
    const Ranks ranks{comm_, std::get<1>(spec)};
    const GuardOptions options =
        refusing(ranks.comm, [&] { return guard_from("Optimizer", guard); });
    Converted given =
        refusing(comm_, [&] { return convert(groups, owns_weights_, idle_, stream); });
    optimizer = without_gil([&] {
      return std::make_unique<Optimizer>(std::move(given.groups), options, given.stream, ranks,
                                         offload_, lender_);
    });
    producer = given.producer;
    movable_ = std::move(given.movable);
    optimizer->on_warning([this](const std::string& message) { warnings_.push_back(message); });
  }

  // Calls a method of the optimizer that may wait.
  auto call(auto method, const auto&... arguments) {
    const std::scoped_lock turn(turn_);
    return without_gil([&] { return std::invoke(method, *optimizer, arguments...); });
  }

  // With `expected`, all ranks make the call, even those that have no change.
  void regroup(const std::vector<GroupSpec>& groups, bool expected, const py::object& stream) {
    const std::scoped_lock turn(turn_);
    const bool collective = expected || groups.size() != params().rules().size();
    Converted given = refusing(collective ? comm_ : std::nullopt,
                               [&] { return convert(groups, owns_weights_, idle_, stream); });
    if (expected) detail::expect_change(*optimizer);
    without_gil([&] { optimizer->regroup(std::move(given.groups), given.stream); });
    producer = given.producer;
  }

  // These three return false, having done nothing, if a borrowed weight has changed its shape,
  // dtype or device, or its rule has changed its structure. The caller must then regroup.
  bool refresh(const Call& call) {
    return open(call, [&](Importer& importer) {
      importer.run([&](Stream on) { optimizer->refresh(on); });
    });
  }

  bool accumulate(const Call& call, const py::object& gradients, const py::object& count) {
    return open(call, [&](Importer& importer) {
      borrow(gradients, importer, Use::kRead);
      const Count value = py::isinstance<py::int_>(count)
                              ? Count(count.cast<std::int64_t>())
                              : importer.borrow(count, {"count"}, Use::kRead);
      importer.run([&](Stream on) { optimizer->accumulate(views_, value, on); });
      in_use = importer.in_use(params().device());
    });
  }

  bool step(const Call& call, const py::object& gradients, const py::object& skip) {
    return open(call, [&](Importer& importer) {
      borrow(gradients, importer, Use::kRead);
      launch(importer, skip, {});
    });
  }

  // The same step, started as early as can be: the device measures the gradients while `confirm`
  // is asked and the weights are looked at. Returns false, having done nothing, if anything at all
  // is out of the ordinary, and leaves it to `step` to say what.
  bool step_early(const Call& call, const py::list& gradients, const py::object& skip,
                  const py::list& weights, const py::function& confirm) {
    bool confirmed = false;
    try {
      return open(call, [&](Importer& importer) {
        const auto check_the_rest = [&] {
          const py::gil_scoped_acquire gil;
          const auto negated = [&](py::handle gradient) { return importer.negated(gradient); };
          confirmed = confirm().cast<bool>() &&
                      compare(params(), weights, importer) == Change::kNone &&
                      std::none_of(gradients.begin(), gradients.end(), negated);
          if (!confirmed) throw Error("step: called off");
        };
        borrow(gradients, importer, Use::kPeek);
        launch(importer, skip, {.confirm = check_the_rest});
      });
    } catch (const Error&) {
      if (confirmed) throw;
      return false;
    }
  }

  // See detail::send_gradient.
  std::optional<TensorHandle> send_gradient(const std::string& name, const py::object& gradient,
                                            const py::object& onto, const py::dict& guard) {
    const std::scoped_lock turn(turn_);
    Importer importer = importer_for("backward", py::none());
    const Label label{"gradient of", &name};
    detail::Outgoing outgoing{name, importer.own(gradient, label, Use::kWrite).tensor, {}};
    if (!onto.is_none()) outgoing.onto = importer.borrow(onto, label, Use::kPeek);
    optimizer->guard() = guard_from("backward", guard);
    const std::optional<Tensor> sent =
        importer.run([&](Stream on) { return detail::send_gradient(*optimizer, outgoing, on); });
    return sent ? std::optional(TensorHandle{*sent, producer}) : std::nullopt;
  }

  void land_gradients() {
    call(&detail::land_gradients, importer_for("backward", py::none()).stream());
  }

  // `saved` is a SavedGuard, and `pending` names the parameters that have a gradient in its window.
  void resume(const Rules& specs, const py::dict& guard, const py::object& saved,
              std::vector<std::string> pending, const py::object& stream) {
    Progress progress = progress_from(saved, call(&Optimizer::dynamic_scale));
    progress.pending = std::move(pending);
    const std::scoped_lock turn(turn_);
    std::vector<Rule> rules = rules_from("load", specs);
    const GuardOptions options = guard_from("load", guard);
    importer_for("load", stream).run([&](Stream on) {
      optimizer->resume(std::move(rules), options, progress, on);
    });
  }

  // Goes on with the counters of the handle that this one replaces.
  void take_over(Handle& earlier) {
    const Progress counters = earlier.call(&detail::counters);
    importer_for("Optimizer", py::none()).run([&](Stream on) {
      optimizer->resume(params().rules(), GuardOptions(optimizer->guard()), counters, on);
    });
    optimizer->set_defined(detail::is_defined(*earlier.optimizer));
  }

  // Collective, under ZeRO. From the parts of some state that the ranks hold, each with its
  // interval, it returns the parts that this rank would keep. The optimizer is not changed.
  py::dict move_into_place(
      const std::map<std::string, std::pair<StateSpec, std::optional<Pair>>>& given) {
    const std::scoped_lock turn(turn_);
    if (!comm_) throw ValueError("there are no other ranks");
    const Communicator& comm = *comm_;
    Importer importer = importer_for("load_state_dict", py::none());
    ParamTable table = params();
    for (Param& param : table.trained()) param.state.clear();
    refusing(comm_, [&] {
      for (const auto& [name, held] : given) {
        Param& param = table.find(importer.call(), name);
        param.state = state_from(name, held.first, importer);
        param.state_interval = held.second;
      }
    });
    importer.run([&](Stream on) {
      transfer_state(importer.call(), table, comm, Memory(lender_, offload_), on);
    });
    py::dict moved;
    for (const auto& [name, held] : given)
      moved[py::str(name)] = handles_of(table.find(importer.call(), name).state);
    return moved;
  }

  py::dict state(const std::string& name) {
    const std::scoped_lock turn(turn_);
    return handles_of(optimizer->state(name));
  }

  // Makes the trained weights' entries in `state` the owners of the state, which the core then only
  // borrows. `own(key, tensor, held)` gives the entry for a tensor that `held` is not already.
  // Returns whether there was any.
  bool hand_over_state(const py::list& weights, py::dict& state, const py::type& plain,
                       const py::function& own) {
    const std::scoped_lock turn(turn_);
    Importer importer("step", py::none());
    bool any = false;
    each_shown(params(), weights, [&](std::size_t, const Param& shown, py::handle weight) {
      Param& param = params().trained()[shown.row];
      const py::dict entry = state.attr("setdefault")(weight, py::dict());
      for (const StateSlot& slot : all_slots()) {
        const auto found = param.state.find(slot.key);
        if (found == param.state.end()) {
          if (entry.contains(slot.key)) entry.attr("pop")(slot.key);
          continue;
        }
        Tensor& tensor = found->second;
        const py::object held = entry.contains(slot.key) ? py::object(entry[slot.key]) : py::none();
        const bool same = py::type::handle_of(held).is(plain) &&
                          !held.attr("is_inference")().cast<bool>() &&
                          lies_at(importer.borrow(held, {"state"}, Use::kPeek), tensor);
        if (!same) entry[slot.key] = own(slot.key, TensorHandle{tensor, producer}, held);
        any |= !same;
        tensor = Tensor(tensor.view());
      }
    });
    return any;
  }

  void restart_dynamic_scale() {
    const std::scoped_lock turn(turn_);
    importer_for("loss_scale", py::none()).run([&](Stream on) {
      optimizer->set_dynamic_scale({}, on);
    });
  }

  std::vector<std::string> take_warnings() {
    return turn_.busy ? std::vector<std::string>() : std::exchange(warnings_, {});
  }

  ParamTable& params() const { return detail::params_of(*optimizer); }

 private:
  py::dict handles_of(const State& state) const {
    py::dict handles;
    for (const auto& [key, tensor] : state) handles[py::str(key)] = TensorHandle{tensor, producer};
    return handles;
  }

  Importer importer_for(const char* call, py::handle stream) const {
    Importer importer(call, stream);
    importer.streams().consult(producer, params().device());
    return importer;
  }

  // Takes up what the call brings, and runs `body`.
  bool open(const Call& call, const std::function<void(Importer&)>& body) {
    const std::scoped_lock turn(turn_);
    const auto& [name, rules, guard, weights, stream] = call;
    if (rules.size() != params().rules().size()) return false;
    Importer importer = importer_for(name.c_str(), stream);
    check_unmoved(params(), movable_, importer);
    const Change change = weights ? compare(params(), *weights, importer) : Change::kNone;
    if (change == Change::kKind) return false;
    if (weights && change == Change::kMemory) follow(*weights, importer);
    optimizer->guard() = guard_from(importer.call(), guard);
    scheduled_.clear();
    bool fits = true;
    for (std::int64_t group = 0; auto [algorithm, options] : rules) {
      options = scheduled_.take({algorithm, options}, params().device(), importer);
      const Rule& before = params().rules()[group];
      const Rule& now = optimizer->rule(group) =
          rule_from(importer.call(), algorithm, options, group);
      check_same_format({name, group++}, before, now);
      fits &= same_structure(before, now);
    }
    if (!fits && !owns_weights_) return false;
    body(importer);
    return true;
  }

  // Points the optimizer at the memory that the weights have now.
  void follow(const py::list& weights, Importer& importer) {
    std::vector<Tensor> found;
    found.reserve(params().listings());
    while (found.size() < params().listings())
      found.push_back(params().listed(found.size()).weight);
    each_shown(params(), weights, [&](std::size_t listing, const Param& param, py::handle weight) {
      found[listing] = Tensor(importer.whole(weight, {"weight", &param.name}, Use::kWrite));
    });
    importer.run([&](Stream on) { optimizer->rebind(std::move(found), on); });
  }

  // A dict by name, or a list with an entry for each weight that is shown.
  void borrow(const py::object& gradients, Importer& importer, Use use) {
    views_.assign(params().listings(), std::nullopt);
    const auto take = [&](std::size_t listing, const Param& param, py::handle each) {
      if (!each.is_none())
        views_[listing] = importer.borrow(each, {"gradient of", &param.name}, use);
    };
    if (!owns_weights_) return each_shown(params(), gradients, take);
    for (const auto [name, each] : py::dict(gradients)) {
      const std::size_t listing = params().listing_of(importer.call(), py::str(name));
      take(listing, params().listed(listing), each);
    }
  }

  // `skip` is a bool or a tensor of one, which the host reads only if the step's device cannot.
  void launch(Importer& importer, const py::object& skip, StepOptions options) {
    if (!py::isinstance<py::bool_>(skip)) {
      const TensorView flag = importer.borrow(skip, {"skip"}, Use::kRead);
      if (flag.device == params().device()) options.skip_if = flag;
    }
    options.skip = !options.skip_if && py::bool_(skip);
    options.stream = importer.stream();
    options.peers = peers;
    scheduled_.show(options);
    without_gil([&] { optimizer->step(views_, options); });
    in_use = importer.in_use(params().device());
  }

  bool owns_weights_;
  detail::Lender lender_;
  std::optional<Communicator> comm_;
  Device idle_;
  Offload offload_;
  decltype(Converted::movable) movable_;
  Turn turn_;
  std::vector<std::optional<TensorView>> views_;
  ScheduledOptions scheduled_;
  std::vector<std::string> warnings_;

 public:
  Producer producer;
  std::optional<Communicator> peers;  // For the next steps.
  py::object in_use = py::none();     // Importer::in_use, for the last step or accumulation.
  std::unique_ptr<Optimizer> optimizer;
};

}  // namespace

void bind_optimizer(py::module_& module) {
  using Name = const std::string&;
  module.def("rehearse", rehearse);
  module.def("address_of", [](const TensorHandle& self) {
    return reinterpret_cast<std::uintptr_t>(self.tensor.data());
  });
  module.def("check_guard", [](const py::object& saved) {
    const auto given = [&](const char* key) { return saved.attr(key); };
    const py::dict options("max_grad_norm"_a = given("max_grad_norm"),
                           "spike_sigmas"_a = given("spike_sigmas"),
                           "loss_scale"_a = given("loss_scale"));
    detail::check_progress("load", guard_from("load", options), progress_from(saved));
  });
  py::class_<Handle>(module, "Optimizer")
      .def(py::init<const std::vector<GroupSpec>&, const py::dict&, const Layout&,
                    const py::object&, const py::object&>())
      .def_readwrite("peers", &Handle::peers)
      .def("regroup", &Handle::regroup)
      .def("step", &Handle::step)
      .def("step_early", &Handle::step_early)
      .def("accumulate", &Handle::accumulate)
      .def("refresh", &Handle::refresh)
      .def("send_gradient", &Handle::send_gradient)
      .def("land_gradients", &Handle::land_gradients)
      .def("forget_measures", [](Handle& self) { self.call(&detail::forget_measures); })
      .def("wait", [](Handle& self) { self.call(&detail::wait); })
      .def("resume", &Handle::resume)
      .def("move_into_place", &Handle::move_into_place)
      .def("state", &Handle::state)
      .def("hand_over_state", &Handle::hand_over_state)
      .def("in_graph", [](Handle& self) { return detail::in_graph(*self.optimizer); })
      .def("restart_dynamic_scale", &Handle::restart_dynamic_scale)
      .def("take_warnings", &Handle::take_warnings)
      .def("take_over", &Handle::take_over)
      .def("progress",
           [](Handle& self, const py::dict& guard) {
             return fields_of(guard_from("Optimizer", guard), self.call(&Optimizer::progress));
           })
      .def("pending_names", [](Handle& self) { return self.call(&Optimizer::progress).pending; })
      .def("window",
           [](Handle& self) {
             const std::optional<Window> open = self.call(&Optimizer::window);
             return open ? std::optional(Pair{open->count, open->micro_batches}) : std::nullopt;
           })
      .def("skipped_steps", [](Handle& self) { return self.call(&Optimizer::skip_counts).total; })
      .def("dynamic_scale", [](Handle& self) { return self.call(&Optimizer::dynamic_scale).scale; })
      .def("report", [](Handle& self) { return self.call(&Optimizer::last_report); })
      .def("check_options", [](Handle& self) { self.optimizer->check_options(); })
      .def("fits",
           [](Handle& self, Name call, const Rules& rules) {
             return detail::fits(*self.optimizer, rules_from(call.c_str(), rules));
           })
      .def("expect_change", [](Handle& self) { detail::expect_change(*self.optimizer); })
      .def("set_stand_in",
           [](Handle& self, Name name, bool value) {
             self.params().find("step", name).handling.stand_in = value;
           })
      .def("set_defined", [](Handle& self, bool defined) { self.optimizer->set_defined(defined); })
      .def("device", [](Handle& self) { return to_string(self.params().device()); })
      .def("trained", [](Handle& self) { return self.optimizer->trained(); })
      .def("window_open", [](Handle& self) { return self.optimizer->window_open(); })
      .def("state_interval",
           [](Handle& self, Name name) { return self.params().find("state", name).state_interval; })
      .def("take_in_use", [](Handle& self) { return std::exchange(self.in_use, py::none()); })
      .def("pending",
           [](Handle& self, Name name) {
             return TensorHandle{self.call(&Optimizer::pending, name, Stream{}), self.producer};
           })
      .def("dynamic_scale_view",
           [](Handle& self) {
             return TensorHandle{self.call(&Optimizer::dynamic_scale_view), self.producer};
           })
      .def("__reduce__", [](const Handle&) {
        throw TypeError("an Optimizer cannot be pickled or deep-copied; use save and load");
      });
}

}  // namespace shardstep::python
