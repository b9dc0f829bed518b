#include "options.hpp"

namespace shardstep::python {

Rule Options::rule(py::handle algorithm) const {
  if (algorithm.equal(py::str("adamw"))) return adamw();
  if (algorithm.equal(py::str("muon"))) return muon();
  if (algorithm.is_none()) return Frozen{};
  throw ValueError(complaint("algorithm", algorithm, "'muon' or 'adamw'"));
}

AdamW Options::adamw() const {
  AdamW rule;
  read("lr", rule.lr);
  read("eps", rule.eps);
  read("weight_decay", rule.weight_decay);
  read("amsgrad", rule.amsgrad);
  read("maximize", rule.maximize);
  bool differentiable = false;
  read("differentiable", differentiable);
  if (differentiable) {
    throw ValueError(complaint("differentiable", find("differentiable"),
                               "False: autograd cannot see into the step"));
  }
  if (const py::handle given = find("betas")) {
    const py::tuple betas = items("betas", given, "two numbers", 2);
    rule.beta1 = number("betas[0]", betas[0]);
    rule.beta2 = number("betas[1]", betas[1]);
  }
  return rule;
}

Muon Options::muon() const {
  Muon rule;
  read("lr", rule.lr);
  read("eps", rule.eps);
  read("weight_decay", rule.weight_decay);
  read("momentum", rule.momentum);
  read("nesterov", rule.nesterov);
  read("transposed", rule.transposed);
  bool maximize = false;
  read("maximize", maximize);
  if (maximize)
    throw ValueError(complaint("maximize", find("maximize"), "False: only AdamW has it"));
  rule.schedule = schedule();
  rule.adjust_lr =
      Muon::AdjustLr{choice("adjust_lr_fn", {"original", "match_rms_adamw", "spectral_unclamped"})};
  rule.matrices = Muon::Matrices{choice("matrices", {"", "flatten", "batch"})};
  if (const py::handle given = find("split"); given && !given.is_none()) {
    for (const py::handle size : items("split", given, "a list of block sizes")) {
      rule.split.push_back(integer("a size in split", size));
    }
  }
  return rule;
}

Schedule Options::schedule() const {
  constexpr const char* kKey = "ns_coefficients";
  constexpr const char* kExpected = "three numbers, three for each step, or 'polar_express'";
  const auto quintic = [&](py::handle triple) {
    const py::tuple values = items(kKey, triple, kExpected, 3);
    const auto at = [&](int i) { return number("one of ns_coefficients", values[i]); };
    return Quintic{at(0), at(1), at(2)};
  };

  const py::handle given_steps = find("ns_steps");
  const std::int64_t steps =
      given_steps ? integer("ns_steps", given_steps) : std::ssize(Muon{}.schedule);
  if (steps < 0 || steps > 99) throw ValueError(complaint("ns_steps", given_steps, "0 to 99"));

  const py::handle given = find(kKey);
  if (!given) return Schedule(steps);
  if (py::isinstance<py::str>(given)) {
    if (given.equal(py::str("polar_express"))) return polar_express();
    throw ValueError(complaint(kKey, given, kExpected));
  }
  const py::tuple entries = items(kKey, given, kExpected);
  if (PyObject_Length(entries[0].ptr()) < 0) {
    PyErr_Clear();
    return Schedule(steps, quintic(entries));  // NOLINT(modernize-return-braced-init-list)
  }
  Schedule each;
  for (const py::handle triple : entries) each.push_back(quintic(triple));
  return each;
}

GuardOptions Options::guard() const {
  GuardOptions guard;
  if (const py::handle limit = find("max_grad_norm"); limit && !limit.is_none()) {
    guard.max_grad_norm = number("max_grad_norm", limit);
  }
  guard.nonfinite = NonFinite{choice("nonfinite", {"skip", "error"})};
  if (const py::handle scale = find("loss_scale"); scale && py::isinstance<py::str>(scale)) {
    guard.dynamic_scale = scale.equal(py::str("dynamic"));
    if (!guard.dynamic_scale)
      throw TypeError(complaint("loss_scale", scale, "a number or 'dynamic'"));
  } else {
    read("loss_scale", guard.loss_scale);
  }
  return guard;
}

py::handle Options::find(const char* key) const { return PyDict_GetItemString(values_.ptr(), key); }

void Options::read(const char* key, double& value) const {
  if (const py::handle given = find(key)) value = number(key, given);
}

void Options::read(const char* key, bool& value) const {
  const py::handle given = find(key);
  if (!given) return;
  if (py::isinstance<py::str>(given)) throw TypeError(complaint(key, given, "True or False"));
  value = py::bool_(py::reinterpret_borrow<py::object>(given));
}

double Options::number(const char* key, py::handle value) const {
  const double result = PyFloat_AsDouble(value.ptr());
  if (result != -1 || PyErr_Occurred() == nullptr) return result;
  PyErr_Clear();
  throw TypeError(complaint(key, value, "a number"));
}

std::int64_t Options::integer(const char* key, py::handle value) const {
  const std::int64_t result = PyLong_AsLongLong(value.ptr());
  if (result != -1 || PyErr_Occurred() == nullptr) return result;
  PyErr_Clear();
  throw TypeError(complaint(key, value, "a 64-bit integer"));
}

py::tuple Options::items(const char* key, py::handle value, const char* expected,
                         std::size_t count) const {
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

std::uint8_t Options::choice(const char* key, std::initializer_list<std::string_view> names) const {
  const py::handle given = find(key);
  if (!given || given.is_none()) return 0;
  std::string expected;
  std::uint8_t position = 0;
  for (const std::string_view name : names) {
    if (!name.empty() && py::isinstance<py::str>(given) && given.equal(py::str(name)))
      return position;
    expected += position == 0 ? "" : position + 1U == names.size() ? " or " : ", ";
    expected += name.empty() ? "None" : shown(py::str(name));
    ++position;
  }
  throw ValueError(complaint(key, given, expected));
}

std::string Options::complaint(const char* key, py::handle value,
                               const std::string& expected) const {
  const std::string group = group_ >= 0 ? "group " + std::to_string(group_) + ": " : "";
  return call_ + (": " + group) + key + " is " + shown(value) + ", expected " + expected;
}

}  // namespace shardstep::python
