// An optimizer's groups as Python lists them, and the tensors that each call is shown.
#pragma once

#include "dlpack.hpp"

namespace shardstep::python {

using RuleSpec = std::pair<py::object, py::dict>;  // Algorithm, options.
using PartSpec = std::optional<std::tuple<Shape, std::int64_t, std::int64_t>>;
using Pair = std::pair<std::int64_t, std::int64_t>;
using IntervalSpec = std::optional<Pair>;
// Name, weight, state, part and the state's interval.
using ParameterSpec =
    std::tuple<std::string, py::object, std::map<std::string, py::object>, PartSpec, IntervalSpec>;
using GroupSpec = std::pair<RuleSpec, std::vector<ParameterSpec>>;

// The parameters in listing order. Every list that is given has one entry for each.
struct Listing {
  enum class Change : std::uint8_t { kNone, kMemory, kKind };

  Device device() const { return weights.empty() ? Device{} : weights.front().device(); }
  // How `shown` differs from `weights`.
  Change compare(const py::list& shown, Importer& importer) const;
  // Where `shown` lies, unless two of them share memory.
  std::optional<std::vector<Tensor>> locate(const py::list& shown, Importer& importer) const;
  void borrow(const py::list& gradients, Importer& importer, Importer::Use use,
              std::vector<std::optional<TensorView>>& views) const;

  std::vector<std::string> names;
  std::vector<Tensor> weights;
};

struct Converted {
  std::vector<Group> groups;
  Listing listing;
  Producer producer;
  Stream stream;
};

Rule rule_from(const char* call, const RuleSpec& spec, std::size_t group);
Converted convert(const std::vector<GroupSpec>& specs, bool own_weights, const py::object& stream);

}  // namespace shardstep::python
