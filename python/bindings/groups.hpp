// An optimizer's groups as Python lists them, and the tensors that each call is shown.
#pragma once

#include "dlpack.hpp"
#include "params/param_table.hpp"

namespace shardstep::python {

using RuleSpec = std::pair<std::optional<std::string>, py::dict>;  // Algorithm, options.
using Pair = std::pair<std::int64_t, std::int64_t>;
using StateSpec = std::map<std::string, py::object>;
// Name, weight, state, part, the state's interval, and whether the name is only a position. Without
// a weight it is frozen.
using ParameterSpec = std::tuple<std::string, py::object, StateSpec, std::optional<PartSpec>,
                                 std::optional<Pair>, bool>;
using GroupSpec = std::pair<RuleSpec, std::vector<ParameterSpec>>;

struct Converted {
  std::vector<Group> groups;
  Producer producer;
  Stream stream;
  // By listing, an alias of each owned weight whose storage torch can move or free under the core.
  std::vector<std::pair<std::size_t, py::object>> movable;
};

// `idle` is the device to work on if all are frozen.
Converted convert(const std::vector<GroupSpec>& specs, bool own_weights, Device idle,
                  const py::object& stream);
State state_from(const std::string& name, const StateSpec& spec, Importer& importer);

// `allocate(device, bytes, stream)` returns an address, and an object that holds the memory there.
detail::Lender lender_from(const py::object& allocate);

// Calls `body(listing, record, tensor)` for each parameter that was given with a weight.
void each_shown(const ParamTable& params, const py::list& shown, const auto& body) {
  for (std::size_t listing = 0, next = 0; listing < params.listings(); ++listing) {
    const Param& param = params.listed(listing);
    if (param.handling.frozen) continue;
    if (next == shown.size()) throw ValueError("step: expected one entry for each parameter");
    body(listing, param, py::handle(PyList_GET_ITEM(shown.ptr(), next++)));
  }
}

// Refuses a trained weight that is no longer where the core would write.
void check_unmoved(const ParamTable& params, const decltype(Converted::movable)& movable,
                   Importer& importer);

// How the weights that are shown differ from the records'.
enum class Change : std::uint8_t { kNone, kMemory, kKind };
Change compare(const ParamTable& params, const py::list& weights, Importer& importer);

}  // namespace shardstep::python
