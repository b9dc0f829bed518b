#include <map>

#include "dlpack.hpp"
#include "shardstep/forecast.hpp"

namespace shardstep::python {
namespace {

TensorHandle partition(const FlatLayout& layout, const py::object& full, int rank,
                       const py::object& stream) {
  Importer importer("partition", stream);
  const TensorHandle given = importer.own(full, {"full"}, Use::kRead);
  return {importer.run([&](Stream on) { return layout.partition(given.tensor, rank, on).local; }),
          given.producer};
}

TensorHandle gather(const FlatLayout& layout, const py::object& local, const Communicator& comm,
                    const py::object& stream) {
  const auto imported = refusing(comm, [&] {
    Importer importer("gather", stream);
    TensorHandle given = importer.own(local, {"local"}, Use::kRead);
    return std::pair{std::move(given), importer.stream()};
  });
  return {without_gil([&] { return layout.gather(imported.first.tensor, comm, imported.second); }),
          imported.first.producer};
}

TensorHandle repartition(const FlatLayout& layout, const py::list& shards, int new_rank,
                         int new_world_size, const py::object& stream) {
  Importer importer("repartition", stream);
  std::vector<Tensor> given;
  for (const py::handle shard : shards)
    given.push_back(importer.own(shard, {"a shard"}, Use::kRead).tensor);
  return {importer.run([&](Stream on) {
            return layout.repartition(given, new_rank, new_world_size, on).local;
          }),
          importer.last_producer()};
}

using Boxes = std::vector<std::pair<Shape, Shape>>;

// On a mesh, `boxes` has each rank's offset and size for every shape.
py::dict forecast(const std::vector<std::tuple<Shape, std::string, std::string>>& tensors,
                  int world_size, bool zero, const std::vector<std::pair<Shape, Boxes>>& boxes) {
  std::map<Shape, std::shared_ptr<std::vector<Box>>> by_shape;
  for (const auto& [shape, listed] : boxes) {
    const auto& own = by_shape[shape] = std::make_shared<std::vector<Box>>();
    for (const auto& [offset, size] : listed) own->push_back({offset, size});
  }
  std::vector<detail::Planned> planned;
  planned.reserve(tensors.size());
  for (const auto& [shape, dtype, algorithm] : tensors) {
    planned.push_back({shape, parse_dtype(dtype),
                       rule_from("forecast", algorithm, py::dict("matrices"_a = "batch")),
                       by_shape[shape]});
  }
  const detail::CostEstimate result =
      without_gil([&] { return detail::forecast(planned, world_size, zero); });
  return py::dict("elements"_a = result.elements, "state_bytes"_a = result.state_bytes,
                  "bytes_sent"_a = result.bytes_sent, "work"_a = result.work,
                  "largest_work"_a = result.largest_work, "calls"_a = result.calls);
}

}  // namespace

void bind_shard(py::module_& module) {
  py::class_<FlatLayout>(module, "FlatLayout")
      .def(py::init<Shape, int>())
      .def("slots", &FlatLayout::slots)
      .def("range", &FlatLayout::range)
      .def("partition", partition)
      .def("gather", gather)
      .def("repartition", repartition);
  module.def("forecast", forecast, "tensors"_a, "world_size"_a, "zero"_a, "boxes"_a = py::list());
}

}  // namespace shardstep::python
