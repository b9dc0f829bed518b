#include "groups.hpp"

#include <algorithm>
#include <set>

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
    const Tensor& known = weights[i];
    if (now.dtype != known.dtype() || now.device != known.device() ||
        !std::ranges::equal(now.shape, known.shape())) {
      return Change::kKind;
    }
    moved |= now.data != known.data() || !std::ranges::equal(now.strides, known.strides());
  }
  return moved ? Change::kMemory : Change::kNone;
}

std::optional<std::vector<Tensor>> Listing::locate(const py::list& shown,
                                                   Importer& importer) const {
  check_length(shown, *this);
  std::vector<Tensor> found;
  found.reserve(names.size());
  std::set<void*> addresses;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const Tensor& weight = found.emplace_back(
        importer.borrow(PyList_GET_ITEM(shown.ptr(), i), {"weight", &names[i]}, Use::kWrite));
    if (weight.size() > 0 && !addresses.insert(weight.data()).second) return std::nullopt;
  }
  return found;
}

void Listing::borrow(const py::list& gradients, Importer& importer, Use use,
                     std::vector<std::optional<TensorView>>& views) const {
  check_length(gradients, *this);
  views.assign(names.size(), std::nullopt);
  for (std::size_t i = 0; i < names.size(); ++i) {
    const py::handle gradient = PyList_GET_ITEM(gradients.ptr(), i);
    if (!gradient.is_none()) views[i] = importer.borrow(gradient, {"gradient of", &names[i]}, use);
  }
}

Rule rule_from(const char* call, const RuleSpec& spec, std::size_t group) {
  return Options(call, spec.second, static_cast<std::int64_t>(group)).rule(spec.first);
}

Converted convert(const std::vector<GroupSpec>& specs, bool own_weights, const py::object& stream) {
  Importer importer("Optimizer", stream);
  Converted result;
  for (const auto& [rule, parameters] : specs) {
    Group group{.parameters = {}, .rule = rule_from("Optimizer", rule, result.groups.size())};
    for (const auto& [name, object, state, part, interval] : parameters) {
      const Label label{"weight", &name};
      Parameter parameter{name, own_weights ? importer.own(object, label, Use::kWrite).tensor
                                            : Tensor(importer.borrow(object, label, Use::kWrite))};
      if (!result.producer.known()) result.producer = importer.last_producer();
      result.listing.names.push_back(name);
      result.listing.weights.push_back(parameter.weight);
      for (const auto& [key, value] : state)
        parameter.state.emplace(key, importer.own(value, {"state of", &name}, Use::kRead).tensor);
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
