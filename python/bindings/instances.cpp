// Picks a few objects out of the whole heap. In Python that would take ten times as long.
#include <unordered_map>

#include "bindings.hpp"

namespace shardstep::python {
namespace {

// It asks the types alone, because a proxy's `__class__` may run any code.
py::list instances(const py::list& objects, const py::function& is_wanted) {
  std::unordered_map<PyTypeObject*, bool> wanted;
  py::list found;
  for (const py::handle object : objects) {
    const auto [known, fresh] = wanted.try_emplace(Py_TYPE(object.ptr()));
    if (fresh) known->second = is_wanted(py::type::handle_of(object)).cast<bool>();
    if (known->second) found.append(object);
  }
  return found;
}

}  // namespace

void bind_instances(py::module_& module) { module.def("instances", instances); }

}  // namespace shardstep::python
