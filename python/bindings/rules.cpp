// Rules and guards from Python values. Types are checked here, and ranges by the library.
#include "groups.hpp"
#include "rules/registry.hpp"

namespace shardstep::python {
namespace {

struct Reader {
  const char* call;
  py::handle values;
  std::int64_t group = -1;

  py::handle find(const char* key) const { return PyDict_GetItemString(values.ptr(), key); }

  std::string complaint(const char* key, py::handle value, const std::string& expected) const {
    return cat(Scope{call, group}, key, " is ", shown(value), ", expected ", expected);
  }

  double number(const char* key, py::handle value) const {
    const double result = PyFloat_AsDouble(value.ptr());
    if (result != -1 || PyErr_Occurred() == nullptr) return result;
    PyErr_Clear();
    throw TypeError(complaint(key, value, "a number"));
  }

  std::int64_t integer(const char* key, py::handle value) const {
    const std::int64_t result = PyLong_AsLongLong(value.ptr());
    if (result != -1 || PyErr_Occurred() == nullptr) return result;
    PyErr_Clear();
    throw TypeError(complaint(key, value, "a 64-bit integer"));
  }

  py::tuple items(const char* key, py::handle value, const char* expected,
                  std::size_t count = 0) const {
    const bool sequence = PySequence_Check(value.ptr()) != 0 && !py::isinstance<py::str>(value);
    auto all = py::reinterpret_steal<py::tuple>(sequence ? PySequence_Tuple(value.ptr()) : nullptr);
    if (!all) {
      PyErr_Clear();
      throw TypeError(complaint(key, value, expected));
    }
    if (all.empty() || (count != 0 && all.size() != count))
      throw ValueError(complaint(key, value, expected));
    return all;
  }

  // The position of the key's value among `names`. None counts as the first.
  std::uint8_t choice(const char* key, std::span<const std::string_view> names) const {
    const py::handle given = find(key);
    if (!given || given.is_none()) return 0;
    for (std::size_t i = 0; i < names.size() && py::isinstance<py::str>(given); ++i) {
      if (!names[i].empty() && given.equal(py::str(names[i]))) return static_cast<std::uint8_t>(i);
    }
    std::string expected;
    while (names.back().empty()) names = names.first(names.size() - 1);
    for (std::size_t i = 0; i < names.size(); ++i) {
      expected += i == 0 ? "" : i + 1 == names.size() ? " or " : ", ";
      expected += names[i].empty() ? "None" : shown(py::str(names[i]));
    }
    throw ValueError(complaint(key, given, expected));
  }

  void read(const char* key, double& value) const {
    if (const py::handle given = find(key)) value = number(key, given);
  }

  void read(const char* key, std::optional<double>& value) const {
    if (const py::handle given = find(key); given && !given.is_none()) value = number(key, given);
  }

  void read(const char* key, int& value) const {
    const py::handle given = find(key);
    if (!given) return;
    if (PyIndex_Check(given.ptr()) == 0 || py::hasattr(given, "__dlpack__"))
      throw TypeError(complaint(key, given, "a whole number"));
    const std::int64_t wide = integer(key, given);
    if (!std::in_range<int>(wide)) throw ValueError(complaint(key, given, "a smaller number"));
    value = static_cast<int>(wide);
  }

  void read(const char* key, bool& value) const {
    const py::handle given = find(key);
    if (!given) return;
    if (py::isinstance<py::str>(given)) throw TypeError(complaint(key, given, "True or False"));
    value = py::bool_(py::reinterpret_borrow<py::object>(given));
  }

  void read(const char* key, Shape& sizes) const {
    const py::handle given = find(key);
    if (!given || given.is_none()) return;
    for (const py::handle size : items(key, given, "a list of block sizes"))
      sizes.push_back(integer(cat("a size in ", key).c_str(), size));
  }

  // One triple is repeated "ns_steps" times.
  void read(const char* key, Schedule& schedule) const {
    constexpr const char* kExpected = "three numbers, three for each step, or 'polar_express'";
    const auto quintic = [&](py::handle triple) {
      const py::tuple all = items(key, triple, kExpected, 3);
      const auto at = [&](int i) { return number("one of ns_coefficients", all[i]); };
      return Quintic{at(0), at(1), at(2)};
    };
    if (const py::handle given = find("ns_steps")) {
      const std::int64_t steps = integer("ns_steps", given);
      if (steps < 0 || steps > 99) throw ValueError(complaint("ns_steps", given, "0 to 99"));
      schedule.resize(steps);
    }
    const py::handle given = find(key);
    if (!given) return;
    if (py::isinstance<py::str>(given)) {
      if (!given.equal(py::str("polar_express")))
        throw ValueError(complaint(key, given, kExpected));
      schedule = polar_express();
      return;
    }
    const py::tuple entries = items(key, given, kExpected);
    if (PyObject_Length(entries[0].ptr()) < 0) {
      PyErr_Clear();
      std::ranges::fill(schedule, quintic(entries));
      return;
    }
    schedule.clear();
    for (const py::handle triple : entries) schedule.push_back(quintic(triple));
  }

  template <class Options, class Value>
  void take(const Option<Options, Value>& option, Options& rule) const {
    read(option.key, rule.*option.member);
  }

  // False would otherwise count as 0, and turn the option on.
  template <class Options>
  void take(const Option<Options, std::optional<double>>& option, Options& rule) const {
    if (const py::handle given = find(option.key); given && py::isinstance<py::bool_>(given))
      throw TypeError(complaint(option.key, given, "a number or None"));
    read(option.key, rule.*option.member);
  }

  template <class Options>
  void take(const OptionPair<Options>& option, Options& rule) const {
    const py::handle given = find(option.key);
    if (!given) return;
    const py::tuple both = items(option.key, given, "two numbers", 2);
    rule.*option.first = number(cat(option.key, "[0]").c_str(), both[0]);
    rule.*option.second = number(cat(option.key, "[1]").c_str(), both[1]);
  }

  template <class Options, class Enum>
  void take(const Choice<Options, Enum>& option, Options& rule) const {
    rule.*option.member = Enum{choice(option.key, option.names)};
  }

  void take(const Unsupported& option, const auto& /*rule*/) const {
    bool wanted = false;
    read(option.key, wanted);
    if (wanted)
      throw ValueError(complaint(option.key, find(option.key), cat("False: ", option.reason)));
  }
};

TensorHandle iterate(const py::object& x, const py::dict& options, const py::object& stream) {
  const Muon rule = std::get<Muon>(rule_from("orthogonalize", "muon", options));
  Importer importer("orthogonalize", stream);
  const TensorView view = importer.borrow(x, {"x"}, Use::kRead);
  return {importer.run([&](Stream on) { return orthogonalize(view, rule.schedule, rule.eps, on); }),
          importer.last_producer()};
}

}  // namespace

Rule rule_from(const char* call, const std::optional<std::string>& algorithm,
               const py::dict& options, std::int64_t group) {
  const Reader reader{call, options, group};
  Rule found;
  each_rule([&]<class Options>(RuleTraits<Options> traits, std::size_t) {
    if (algorithm != traits.kName) return;
    Options& rule = found.emplace<Options>();
    each_option(traits.kRates, [&](const auto& option) { reader.take(option, rule); });
    each_option(traits.kStructure, [&](const auto& option) { reader.take(option, rule); });
  });
  if (const char* key = "normuon_beta"; algorithm && !std::holds_alternative<Muon>(found)) {
    if (const py::handle given = reader.find(key); given && !given.is_none())
      throw ValueError(reader.complaint(key, given, "None: only Muon has it"));
  }
  if (algorithm && std::holds_alternative<Frozen>(found))
    throw ValueError(reader.complaint("algorithm", py::str(*algorithm), "a rule's name"));
  return found;
}

GuardOptions guard_from(const char* call, const py::dict& options) {
  const Reader reader{call, options};
  GuardOptions guard;
  reader.read("max_grad_norm", guard.max_grad_norm);
  reader.read("spike_sigmas", guard.spike_sigmas);
  reader.read("track_norms", guard.track_norms);
  constexpr std::array<std::string_view, 2> kNonFinite{"skip", "error"};
  guard.nonfinite = NonFinite{reader.choice("nonfinite", kNonFinite)};
  if (const py::handle scale = reader.find("loss_scale"); scale && py::isinstance<py::str>(scale)) {
    guard.dynamic_scale = scale.equal(py::str("dynamic"));
    if (!guard.dynamic_scale)
      throw TypeError(reader.complaint("loss_scale", scale, "a number or 'dynamic'"));
  } else {
    reader.read("loss_scale", guard.loss_scale);
  }
  return guard;
}

void bind_rules(py::module_& module) {
  py::set rates;
  each_rule([&](auto traits, std::size_t) {
    each_option(traits.kRates, [&](const auto& option) { rates.add(option.key); });
  });
  module.def("orthogonalize", iterate);
  module.attr("RATE_KEYS") = rates;
}

}  // namespace shardstep::python
