#include "dlpack.hpp"
#include "options.hpp"

namespace shardstep::python {
namespace {

TensorHandle iterate(const py::object& x, const py::dict& options, const py::object& stream) {
  const Muon rule = std::get<Muon>(rule_from("orthogonalize", "muon", options));
  Importer importer("orthogonalize", stream);
  const TensorView view = importer.borrow(x, {"x"}, Use::kRead);
  return {importer.run([&](Stream on) { return orthogonalize(view, rule.schedule, rule.eps, on); }),
          importer.last_producer()};
}

}  // namespace

void bind_muon(py::module_& module) { module.def("orthogonalize", iterate); }

}  // namespace shardstep::python
