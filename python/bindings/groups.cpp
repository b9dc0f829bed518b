#include "groups.hpp"

#include <algorithm>

namespace shardstep::python {

Change compare(const ParamTable& params, const py::list& weights, Importer& importer) {
  Change change = Change::kNone;
  each_shown(params, weights, [&](std::size_t, const Param& param, py::handle weight) {
    const TensorView now = importer.borrow(weight, {"weight", &param.name}, Use::kPeek);
    const Tensor& known = param.weight;
    if (now.dtype != known.dtype() || now.device != known.device() ||
        !std::ranges::equal(now.shape, known.shape())) {
      change = Change::kKind;
    } else if (now.data != known.data() || !std::ranges::equal(now.strides, known.strides())) {
      change = std::max(change, Change::kMemory);
    }
  });
  return change;
}

void check_unmoved(const ParamTable& params, const decltype(Converted::movable)& movable,
                   Importer& importer) {
  for (const auto& [listing, alias] : movable) {
    const Param& param = params.listed(listing);
    const ErrorLabel label{importer.call(), "the storage of weight", &param.name};
    if (param.row == Param::kNoRow ||
        importer.borrow(alias, {"weight", &param.name}, Use::kPeek).data == param.weight.data()) {
      continue;
    }
    throw ValueError(cat(label, " has moved or been freed, as by resize_ or share_memory_; ",
                         "make a new optimizer, or use shardstep.torch"));
  }
}

State state_from(const std::string& name, const StateSpec& spec, Importer& importer) {
  State state;
  for (const auto& [key, value] : spec) {
    const std::string role = key + " of";
    state.emplace(key, importer.own(value, {role.c_str(), &name}, Use::kRead).tensor);
  }
  return state;
}

detail::Lender lender_from(const py::object& allocate) {
  if (allocate.is_none()) return {};
  return [kept = share(allocate)](Device device, std::int64_t bytes, Stream stream) {
    const py::gil_scoped_acquire gil;
    const auto [address, holder] =
        py::handle(static_cast<PyObject*>(kept.get()))(
            to_string(device), bytes, reinterpret_cast<std::intptr_t>(stream.handle))
            .cast<std::pair<std::intptr_t, py::object>>();
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return std::shared_ptr<void>(share(holder), reinterpret_cast<void*>(address));
  };
}

Converted convert(const std::vector<GroupSpec>& specs, bool own_weights, Device idle,
                  const py::object& stream) {
  Importer importer("Optimizer", stream);
  Converted result;
  std::size_t listing = 0;
  for (const auto& [rule, parameters] : specs) {
    Group group{{}, rule_from("Optimizer", rule.first, rule.second, std::ssize(result.groups))};
    for (const auto& [name, object, state, part, interval, unnamed] : parameters) {
      const Label label{"weight", &name};
      Parameter parameter{name, Tensor(TensorView{.device = idle})};
      parameter.handling = {
          .frozen = !own_weights && object.is_none(), .distinct = !own_weights, .unnamed = unnamed};
      if (!parameter.handling.frozen) {
        parameter.weight = own_weights ? importer.own(object, label, Use::kWrite).tensor
                                       : Tensor(importer.whole(object, label, Use::kWrite));
        if (!result.producer.known()) result.producer = importer.last_producer();
      }
      parameter.state = state_from(name, state, importer);
      if (own_weights && py::hasattr(object, "untyped_storage"))
        result.movable.emplace_back(listing, object.attr("detach")());
      ++listing;
      if (part) parameter.part = part_from(*part);
      parameter.state_interval = interval;
      group.parameters.push_back(std::move(parameter));
    }
    result.groups.push_back(std::move(group));
  }
  result.stream = importer.stream();
  return result;
}

}  // namespace shardstep::python
