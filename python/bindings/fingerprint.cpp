// Tells whether a torch optimizer's parameters or state have been replaced or moved. The adapter
// asks on every step, and in Python the question would cost as much as a small step.
#include "dlpack.hpp"

namespace shardstep::python {
namespace {

// Objects are told by their addresses, and tensors also by those of their elements.
py::bytes fingerprint(const py::list& groups, const py::dict& state, const py::frozenset& keys) {
  Importer importer("step", py::none());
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
      if (!keys.contains(key)) continue;
      marks.insert(marks.end(), {param.ptr(), value.ptr()});
      try {
        marks.push_back(importer.borrow(value, {"state"}, Use::kPeek).data);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
        // A count may be a plain number. Anything else is refused once the change is noticed.
      }
    }
  }
  return {reinterpret_cast<const char*>(marks.data()), marks.size() * sizeof(void*)};
}

}  // namespace

void bind_fingerprint(py::module_& module) { module.def("fingerprint", fingerprint); }

}  // namespace shardstep::python
