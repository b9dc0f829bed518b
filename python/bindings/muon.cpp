#include "dlpack.hpp"
#include "options.hpp"

namespace shardstep::python {
namespace {

using py::literals::operator""_a;

TensorHandle iterate(const py::object& x, const py::dict& options, const py::object& stream) {
  const Muon rule = std::get<Muon>(rule_from("orthogonalize", "muon", options));
  Importer importer("orthogonalize", stream);
  const TensorView view = importer.borrow(x, {"x"}, Importer::Use::kRead);
  const Stream on = importer.stream();
  return {without_gil([&] { return orthogonalize(view, rule.schedule, rule.eps, on); }),
          importer.last_producer()};
}

}  // namespace

void bind_muon(py::module_& module) {
  module.def("orthogonalize", iterate, "x"_a, "options"_a, "stream"_a);
}

}  // namespace shardstep::python
