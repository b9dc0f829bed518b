// Regions, for checkpoints, state dicts and the sending of weights.
#include "sharding/region.hpp"

#include <algorithm>

#include "dlpack.hpp"
#include "sharding/tiling.hpp"

namespace shardstep::python {
namespace {

py::tuple tuple_of(const Shape& numbers) { return py::cast(numbers); }
py::tuple tuple_of(const Box& box) {
  return py::make_tuple(tuple_of(box.offset), tuple_of(box.size));
}
py::tuple tuple_of(Interval interval) { return py::make_tuple(interval.start, interval.stop); }

py::tuple part_of(const Region& region) {
  const py::object box = region.is_flat() ? py::object(py::none()) : tuple_of(region.box());
  return py::make_tuple(tuple_of(region.shape()), region.interval().start, region.interval().stop,
                        box);
}

Region checked_region(const PartSpec& spec, const std::string& call, const std::string& role) {
  const Part part = part_from(spec);
  check_part({call, role}, part);
  return Region(part);
}

// Refuses regions that do not cover their tensor exactly once. The ranks are in order.
Tiling tiling_of(const std::vector<std::pair<int, PartSpec>>& held) {
  Tiling tiling;
  for (const auto& [rank, spec] : held) tiling.add(rank, checked_region(spec, "load", "one"));
  if (const auto fault = tiling_fault(std::get<0>(held.at(0).second), tiling.regions))
    throw ValueError(*fault);
  return tiling;
}

// A checkpoint stores flat regions in row-major order, and any others box after box.
bool is_flat(const Tiling& tiling) { return std::ranges::all_of(tiling.regions, &Region::is_flat); }

py::object stored_boxes(const Tiling& tiling) {
  if (is_flat(tiling)) return py::none();
  py::list boxes;
  for (const Region& region : tiling.regions) {
    for (const Box& box : region.boxes()) boxes.append(tuple_of(box));
  }
  return py::tuple(boxes);
}

// Where a rank's elements begin among the stored ones, and all the ranks that hold them.
py::tuple share_of(const Tiling& tiling, int rank) {
  const auto place = tiling.place_of(rank);
  if (!place) return py::make_tuple(0, py::tuple());
  std::int64_t before = 0;
  for (std::size_t i = 0; i < place->first; ++i) before += tiling.regions[i].size();
  return py::make_tuple(is_flat(tiling) ? tiling.regions[place->first].interval().start : before,
                        py::tuple(py::cast(tiling.holders[place->first])));
}

}  // namespace

Part part_from(const PartSpec& spec) {
  const auto& [shape, start, stop, box] = spec;
  return {shape, start, stop, box ? std::optional(Box{box->first, box->second}) : std::nullopt};
}

void bind_region(py::module_& module) {
  py::class_<Region>(module, "Region")
      .def(py::init(&checked_region), "part"_a, "call"_a = "Region", "role"_a = "it")
      .def_property_readonly("spec", part_of)
      .def_property_readonly("size", &Region::size)
      .def_property_readonly("interval",
                             [](const Region& self) { return tuple_of(self.interval()); })
      .def("part",
           [](const Region& self, std::int64_t first, std::int64_t count) {
             if (first < 0 || count < 0 || count > self.size() - first)
               throw ValueError("expected a part within the region");
             return self.part(first, count);
           })
      .def("hull",
           [](const Region& self, const Region& other) {
             if (self.shape() != other.shape()) throw ValueError("expected regions of one tensor");
             return tuple_of(self.hull(other));
           })
      .def("boxes",
           [](const Region& self) {
             py::list boxes;
             for (const Box& box : self.boxes()) boxes.append(tuple_of(box));
             return boxes;
           })
      .def("__eq__",
           [](const Region& self, const py::object& other) {
             return py::isinstance<Region>(other) && self == other.cast<const Region&>();
           })
      .def("__hash__", [](const Region& self) { return py::hash(part_of(self)); });

  py::class_<Tiling>(module, "Tiling")
      .def(py::init(&tiling_of))
      .def_readonly("regions", &Tiling::regions)
      .def_readonly("holders", &Tiling::holders)
      .def("boxes", stored_boxes)
      .def("share_of", share_of);

  module.def("copy_overlap", [](const TensorHandle& to, const Region& to_region,
                                const TensorHandle& from, const Region& from_region) {
    without_gil([&] {
      copy_overlap(to.tensor, to_region, from.tensor.reinterpret(to.tensor.dtype()), from_region);
    });
  });
}

}  // namespace shardstep::python
