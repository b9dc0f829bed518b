// Regions, for checkpoints, state dicts and the sending of weights.
#include "sharding/region.hpp"

#include "dlpack.hpp"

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
      .def_property_readonly("is_flat", &Region::is_flat)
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

  module.def("tiling_fault", [](const Shape& shape, const std::vector<Region>& regions) {
    return tiling_fault(shape, regions);
  });
  module.def("copy_overlap", [](const TensorHandle& to, const Region& to_region,
                                const TensorHandle& from, const Region& from_region) {
    without_gil([&] {
      copy_overlap(to.tensor, to_region, from.tensor.reinterpret(to.tensor.dtype()), from_region);
    });
  });
}

}  // namespace shardstep::python
