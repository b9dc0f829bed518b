// What the slots of a parameter's state say of themselves, and the writing of saved state to them.
#include <algorithm>

#include "groups.hpp"
#include "params/filling.hpp"
#include "rules/registry.hpp"

namespace shardstep::python {
namespace {

// The fields of Python's Slot.
py::tuple spec_of(const StateSlot& slot, const Shape& lines) {
  const bool counts = slot.kind == StateSlot::Kind::kStep;
  const Shape axes = slot.paired ? Shape{2} : slot.by_element() || counts ? Shape{} : lines;
  py::list replaces;
  for (const char* key : slot.replaces) {
    if (key != nullptr) replaces.append(key);
  }
  return py::make_tuple(slot.key, to_string(slot.dtype),
                        slot.by_element() ? "elements"
                        : counts          ? "count"
                                          : "lines",
                        py::tuple(py::cast(axes)), slot.narrows(), slot.starts_as_weight,
                        slot.kind == StateSlot::Kind::kMaster
                            ? std::optional(to_string(slot.completes))
                            : std::nullopt,
                        py::tuple(replaces));
}

// The options that decide which slots there are. In a manifest, others may stand for tensors.
py::dict slot_options(const py::dict& options) {
  py::dict own;
  const auto take = [&](const char* key) {
    if (key != nullptr && options.contains(key)) own[key] = options[key];
  };
  take("moments");
  take("master_bits");
  for (const StateSlot& slot : all_slots()) take(slot.option);
  return own;
}

// The weight may be of any type. Without its shape, a slot for lines has no axes.
py::list slots(const std::string& call, const std::string& name, const RuleSpec& spec,
               const std::string& dtype, const std::optional<Shape>& shape) {
  py::dict options = shape ? spec.second.attr("copy")() : slot_options(spec.second);
  // Reading a rate may wait for the GPU.
  each_rule([&](auto traits, std::size_t) {
    each_option(traits.kRates,
                [&](const auto& rate) { options.attr("pop")(rate.key, py::none()); });
  });
  const Rule rule = rule_from(call.c_str(), spec.first, options);
  check_structure({call}, rule);
  const Shape lines = shape ? footprint_of({call, "weight", &name}, *shape, rule).lines : Shape{};
  const bool narrow = dtype == "bfloat16" || dtype == "float16";
  py::list found;
  for (const StateSlot& slot : slots_of(rule, narrow ? parse_dtype(dtype) : kFloat32))
    found.append(spec_of(slot, lines));
  return found;
}

const StateSlot& slot_named(const std::string& key) {
  const auto& all = all_slots();
  const auto found = std::ranges::find_if(all, [&](const auto& each) { return each.key == key; });
  if (found == all.end()) throw ValueError(cat("no state is named ", quote(key)));
  return *found;
}

// The fields of Python's Filling. A check has None in place of each live tensor.
using FillingSpec =
    std::tuple<std::string, StateSpec, Region, StateSpec, Region, std::int64_t, py::object, Region>;

Filling filling_from(const FillingSpec& spec, Importer& importer) {
  const auto& [name, live, region, saved, saved_region, count, weight, weight_region] = spec;
  Filling filling{name, {}, {}, region, {}, saved_region, count};
  const auto borrowed = [&](const std::string& key, py::handle tensor, Use use) {
    const std::string role = key + " of";
    return Tensor(importer.whole(tensor, {role.c_str(), &filling.name}, use));
  };
  for (const auto& [key, tensor] : live) {
    filling.slots.push_back(slot_named(key));
    if (!tensor.is_none()) filling.live.emplace(key, borrowed(key, tensor, Use::kWrite));
  }
  const bool seeds =
      !filling.live.empty() && std::ranges::any_of(filling.slots, &StateSlot::starts_as_weight);
  if (seeds || saved.contains(kWeightKey))
    filling.weight = {borrowed("the weight", weight, Use::kRead), weight_region};
  for (const auto& [key, tensor] : saved)
    filling.saved.emplace(key, borrowed(key, tensor, Use::kRead));
  return filling;
}

void fill(const std::string& call, const std::vector<FillingSpec>& specs, bool only_check) {
  Importer importer(call.c_str(), py::none());
  std::vector<Filling> fillings;
  fillings.reserve(specs.size());
  for (const FillingSpec& spec : specs) fillings.push_back(filling_from(spec, importer));
  importer.run([&](Stream on) {
    if (!only_check) return fill_state(call, fillings, on);
    for (const Filling& each : fillings) check_filling(call, each, on);
  });
}

}  // namespace

void bind_slots(py::module_& module) {
  py::list all;
  for (const StateSlot& slot : all_slots()) all.append(spec_of(slot, {}));
  module.attr("SLOTS") = all;
  module.def("slots_of", slots);
  module.def("fill_state", fill, "call"_a, "fillings"_a, "only_check"_a = false);
  module.def("as_pairs",
             [](const TensorHandle& codes) { return TensorHandle{as_pairs(codes.tensor)}; });
  module.def("as_codes", [](const TensorHandle& pairs) {
    return TensorHandle{without_gil([&] { return as_codes({"save", "state"}, pairs.tensor, {}); })};
  });
}

}  // namespace shardstep::python
