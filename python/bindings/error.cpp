// Python's exception classes: each derives from Error and from the built-in that users would catch.
#include "bindings.hpp"

namespace shardstep::python {
namespace {

py::handle type_error;      // Never released.
bool ranks_failed = false;  // Whether Python has been given a CommunicationError.

// A class that is registered later is tried first.
template <class Thrown>
py::handle define(py::module_& module, const char* name, bool exported, const char* doc,
                  const auto&... bases) {
  const py::handle made =
      py::register_local_exception<Thrown>(module, name, py::make_tuple(py::handle(bases)...));
  made.doc() = doc;
  if (exported) made.attr("__module__") = "shardstep";
  return made;
}

}  // namespace

void bind_errors(py::module_& module) {
  const py::exception<void> base(module, "Error");
  base.doc() = "The base of every error that shardstep raises.";
  base.attr("__module__") = "shardstep";
  define<Error>(module, "DeviceError", false, "A device or an outside library failed.", base,
                PyExc_RuntimeError);
  define<ValueError>(module, "BadValueError", false, "An argument has the wrong value.", base,
                     PyExc_ValueError);
  type_error = define<TypeError>(module, "BadTypeError", false, "An argument has the wrong type.",
                                 base, PyExc_TypeError);
  define<IndexError>(module, "BadIndexError", false, "An id is outside the vocabulary.", base,
                     PyExc_IndexError);
  define<NonFiniteError>(module, "NonFiniteError", true,
                         "A step was skipped for its gradients under nonfinite='error'.", base,
                         PyExc_FloatingPointError, PyExc_RuntimeError);
  define<CommunicationError>(module, "CommunicationError", true,
                             "A rank has died or stalled, or the communicator is closed.", base,
                             PyExc_RuntimeError);
  define<OutOfMemoryError>(module, "OutOfMemoryError", false, "Host or device memory ran out.",
                           base, PyExc_MemoryError, PyExc_RuntimeError);
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const CommunicationError&) {
      ranks_failed = true;
      throw;
    }
  });
  module.def("has_raised_communication_error", [] { return ranks_failed; });
}

void raise_type_error(const std::string& message, py::error_already_set& cause) {
  if (!cause.matches(PyExc_Exception))
    throw cause;  // NOLINT(misc-throw-by-value-catch-by-reference)
  const std::string why = py::str(cause.value());
  py::raise_from(cause, type_error.ptr(), (message + ": " + why.substr(0, why.find('\n'))).c_str());
  throw py::error_already_set();
}

std::string shown(py::handle object) {
  return py::str(py::module_::import("reprlib").attr("repr")(object));
}

}  // namespace shardstep::python
