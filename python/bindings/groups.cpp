#include "groups.hpp"

#include <algorithm>

#include "options.hpp"

namespace shardstep::python {
namespace {

using Use = Importer::Use;

void check_length(const py::list& tensors, const Listing& listing) {
  if (tensors.size() != listing.names.size())
    throw ValueError("step: expected one entry for each parameter");
}

}  // namespace

Listing::Change Listing::compare(const py::list& shown, Importer& importer) const {
  check_length(shown, *this);
  bool moved = false;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const TensorView now =
        importer.borrow(PyList_GET_ITEM(shown.ptr(), i), {"weight", &names[i]}, Use::kPeek);
    const Tensor& known = weights[places[i]];
    if (now.dtype != known.dtype() || now.device != known.device() ||
        !std::ranges::equal(now.shape, known.shape())) {
      return Change::kKind;
    }
    moved |= now.data != known.data() || !std::ranges::equal(now.strides, known.strides());
  }
  return moved ? Change::kMemory : Change::kNone;
}

std::vector<Tensor> Listing::locate(const py::list& shown, Importer& importer) const {
  std::vector<Tensor> found = weights;
  for (std::size_t i = 0; i < names.size(); ++i) {
    found[places[i]] = Tensor(
        importer.borrow(PyList_GET_ITEM(shown.ptr(), i), {"weight", &names[i]}, Use::kWrite));
  }
  return found;
}

void Listing::borrow(const py::list& gradients, Importer& importer, Use use,
                     std::vector<std::optional<TensorView>>& views) const {
  check_length(gradients, *this);
  views.assign(weights.size(), std::nullopt);
  for (std::size_t i = 0; i < names.size(); ++i) {
    const py::handle gradient = PyList_GET_ITEM(gradients.ptr(), i);
    if (!gradient.is_none())
      views[places[i]] = importer.borrow(gradient, {"gradient of", &names[i]}, use);
  }
}

Rule rule_from(const char* call, const RuleSpec& spec, std::size_t group) {
  return rule_from(call, spec.first, spec.second, static_cast<std::int64_t>(group));
}

State state_from(const std::string& name, const StateSpec& spec, Importer& importer) {
  State state;
  for (const auto& [key, value] : spec)
    state.emplace(key, importer.own(value, {"state of", &name}, Use::kRead).tensor);
  return state;
}

Converted convert(const std::vector<GroupSpec>& specs, bool own_weights, const py::object& stream) {
  Importer importer("Optimizer", stream);
  Importer unused("Optimizer", py::none());  // Its tensors have no say in the choice of stream.
  Converted result;
  for (const auto& [rule, parameters] : specs) {
    Group group{.parameters = {}, .rule = rule_from("Optimizer", rule, result.groups.size())};
    for (const auto& [name, object, state, part, interval] : parameters) {
      const Label label{"weight", &name};
      Parameter parameter{name, Tensor(TensorView{})};
      parameter.handling = {.frozen = !own_weights && object.is_none(), .distinct = !own_weights};
      if (!parameter.handling.frozen) {
        parameter.weight = own_weights ? importer.own(object, label, Use::kWrite).tensor
                                       : Tensor(importer.borrow(object, label, Use::kWrite));
        if (!result.producer.known()) result.producer = importer.last_producer();
        result.listing.names.push_back(name);
        result.listing.places.push_back(result.listing.weights.size());
      }
      result.listing.weights.push_back(parameter.weight);
      parameter.state = state_from(name, state, parameter.handling.frozen ? unused : importer);
      if (part) parameter.part = {std::get<0>(*part), std::get<1>(*part), std::get<2>(*part)};
      parameter.state_interval = interval;
      group.parameters.push_back(std::move(parameter));
    }
    result.groups.push_back(std::move(group));
  }
  result.stream = importer.stream();
  return result;
}

}  // namespace shardstep::python
