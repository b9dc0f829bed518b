// Python's exception classes: each derives from Error and from the built-in that users would catch.
#include "bindings.hpp"

namespace shardstep::python {
namespace {

// Never released.
struct Classes {
  py::handle value;
  py::handle type;
  py::handle index;
  py::handle nonfinite;
  py::handle communication;
  py::handle memory;
  py::handle failure;
} classes;

py::handle define(py::module_& module, const std::string& path, const char* doc,
                  const py::tuple& bases) {
  const py::handle made = PyErr_NewExceptionWithDoc(path.c_str(), doc, bases.ptr(), nullptr);
  if (!made) throw py::error_already_set();
  module.attr(made.attr("__name__")) = made;
  return made;
}

void translate(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const ValueError& error) {
    py::set_error(classes.value, error.what());
  } catch (const TypeError& error) {
    py::set_error(classes.type, error.what());
  } catch (const IndexError& error) {
    py::set_error(classes.index, error.what());
  } catch (const NonFiniteError& error) {
    py::set_error(classes.nonfinite, error.what());
  } catch (const CommunicationError& error) {
    py::set_error(classes.communication, error.what());
  } catch (const OutOfMemoryError& error) {
    py::set_error(classes.memory, error.what());
  } catch (const Error& error) {
    py::set_error(classes.failure, error.what());
  }
}

}  // namespace

void bind_errors(py::module_& module) {
  const py::handle error =
      define(module, "shardstep.Error", "The base of every error that shardstep raises.",
             py::make_tuple(py::handle(PyExc_Exception)));
  const auto derive = [&](const char* path, const char* doc, auto... builtins) {
    return define(module, path, doc, py::make_tuple(error, py::handle(builtins)...));
  };
  classes = {
      .value = derive("shardstep._core.BadValueError", "An argument has the wrong value.",
                      PyExc_ValueError),
      .type = derive("shardstep._core.BadTypeError", "An argument has the wrong type.",
                     PyExc_TypeError),
      .index = derive("shardstep._core.BadIndexError", "An id is outside the vocabulary.",
                      PyExc_IndexError),
      .nonfinite = derive("shardstep.NonFiniteError",
                          "A step was skipped for its gradients under nonfinite='error'.",
                          PyExc_FloatingPointError, PyExc_RuntimeError),
      .communication =
          derive("shardstep.CommunicationError",
                 "A rank has died or stalled, or the communicator is closed.", PyExc_RuntimeError),
      .memory = derive("shardstep._core.OutOfMemoryError", "Host or device memory ran out.",
                       PyExc_MemoryError, PyExc_RuntimeError),
      .failure = derive("shardstep._core.DeviceError", "A device or an outside library failed.",
                        PyExc_RuntimeError),
  };
  py::register_local_exception_translator(translate);
}

void raise_type_error(const std::string& message, py::error_already_set& cause) {
  if (!cause.matches(PyExc_Exception))
    throw cause;  // NOLINT(misc-throw-by-value-catch-by-reference)
  const std::string why = py::str(cause.value());
  py::raise_from(cause, classes.type.ptr(),
                 (message + ": " + why.substr(0, why.find('\n'))).c_str());
  throw py::error_already_set();
}

std::string shown(py::handle object) {
  return py::str(py::module_::import("reprlib").attr("repr")(object));
}

}  // namespace shardstep::python
