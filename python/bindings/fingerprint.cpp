// Tells whether a torch optimizer's parameters or state have been replaced. The adapter
// asks on every step, and in Python the question would cost as much as a small step.
#include "bindings.hpp"

namespace shardstep::python {
namespace {

// The objects' addresses.
py::bytes fingerprint(const py::list& groups, const py::dict& state, const py::frozenset& keys) {
  std::vector<const void*> marks;
  marks.reserve(10 * state.size());
  for (const py::handle params : groups) {
    for (const py::handle param : py::list(py::reinterpret_borrow<py::object>(params)))
      marks.push_back(param.ptr());
    marks.push_back(nullptr);
  }
  for (const auto [param, entry] : state) {
    if (!py::isinstance<py::dict>(entry)) continue;
    for (const auto [key, value] : py::reinterpret_borrow<py::dict>(entry)) {
      if (PySet_Contains(keys.ptr(), key.ptr()) != 1) continue;
      marks.push_back(param.ptr());
      marks.push_back(value.ptr());
    }
  }
  return {reinterpret_cast<const char*>(marks.data()), marks.size() * sizeof(void*)};
}

}  // namespace

void bind_fingerprint(py::module_& module) { module.def("fingerprint", fingerprint); }

}  // namespace shardstep::python
