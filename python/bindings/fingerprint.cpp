// Tells whether a torch optimizer's parameters or state have been replaced. The adapter
// asks on every step, and in Python the question would cost as much as a small step.
#include "dlpack.hpp"

namespace shardstep::python {
namespace {

using Marks = std::vector<std::intptr_t>;

void mark_object(Marks& marks, py::handle object) {
  marks.push_back(reinterpret_cast<std::intptr_t>(object.ptr()));
}

void mark_memory(Marks& marks, py::handle value, Importer& importer) {
  try {
    const TensorView view = importer.borrow(value, {"state"}, Use::kPeek);
    marks.insert(marks.end(), {reinterpret_cast<std::intptr_t>(view.data),
                               view.dtype.code << 8 | view.dtype.bits, view.device.is_cuda()});
    marks.insert(marks.end(), view.shape.begin(), view.shape.end());
    marks.insert(marks.end(), view.strides.begin(), view.strides.end());
  } catch (const std::exception&) {  // It is no plain tensor, so the core does not borrow it.
    mark_object(marks, value);
  }
}

// The parameters' addresses, and those of the state's entries or `by_memory` of their elements.
py::bytes fingerprint(const py::list& groups, const py::dict& state, const py::frozenset& keys,
                      bool by_memory) {
  Importer importer("step", py::none());
  Marks marks;
  marks.reserve(32 * state.size());
  for (const py::handle params : groups) {
    for (const py::handle param : py::list(py::reinterpret_borrow<py::object>(params)))
      mark_object(marks, param);
    marks.push_back(0);
  }
  for (const auto [param, entry] : state) {
    if (!py::isinstance<py::dict>(entry)) continue;
    for (const auto [key, value] : py::reinterpret_borrow<py::dict>(entry)) {
      if (PySet_Contains(keys.ptr(), key.ptr()) != 1) continue;
      mark_object(marks, param);
      marks.push_back(py::hash(key));
      by_memory ? mark_memory(marks, value, importer) : mark_object(marks, value);
    }
  }
  return {reinterpret_cast<const char*>(marks.data()), marks.size() * sizeof(std::intptr_t)};
}

}  // namespace

void bind_fingerprint(py::module_& module) { module.def("fingerprint", fingerprint); }

}  // namespace shardstep::python
