// An optimizer's groups as Python lists them, and the tensors that each call is shown.
#pragma once

#include "dlpack.hpp"

namespace shardstep::python {

using RuleSpec = std::pair<std::optional<std::string>, py::dict>;  // Algorithm, options.
using PartSpec = std::optional<std::tuple<Shape, std::int64_t, std::int64_t>>;
using Pair = std::pair<std::int64_t, std::int64_t>;
using IntervalSpec = std::optional<Pair>;
using StateSpec = std::map<std::string, py::object>;
// Name, weight, state, part and the state's interval. Without a weight it is frozen.
using ParameterSpec = std::tuple<std::string, py::object, StateSpec, PartSpec, IntervalSpec>;
using GroupSpec = std::pair<RuleSpec, std::vector<ParameterSpec>>;

// The parameters that were given with a weight. Every list that is shown has one entry for each.
struct Listing {
  enum class Change : std::uint8_t { kNone, kMemory, kKind };

  Device device() const { return places.empty() ? Device{} : weights[places[0]].device(); }
  // How `shown` differs from `weights`.
  Change compare(const py::list& shown, Importer& importer) const;
  // Where `shown` lies. This and `views` have an entry for the frozen parameters too.
  std::vector<Tensor> locate(const py::list& shown, Importer& importer) const;
  void borrow(const py::list& gradients, Importer& importer, Importer::Use use,
              std::vector<std::optional<TensorView>>& views) const;

  std::vector<std::string> names;
  std::vector<std::size_t> places;  // Among all the parameters.
  std::vector<Tensor> weights;      // Of all.
};

struct Converted {
  std::vector<Group> groups;
  Listing listing;
  Producer producer;
  Stream stream;
};

Rule rule_from(const char* call, const RuleSpec& spec, std::size_t group);
State state_from(const std::string& name, const StateSpec& spec, Importer& importer);
Converted convert(const std::vector<GroupSpec>& specs, bool own_weights, const py::object& stream);

}  // namespace shardstep::python
