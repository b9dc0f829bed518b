// The parts of the extension module, and what they share.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>

#include "base/checks.hpp"
#include "gil.hpp"
#include "shardstep/shardstep.hpp"

namespace shardstep::python {

namespace py = pybind11;
using py::literals::operator""_a;

void bind_errors(py::module_& module);
void bind_build_info(py::module_& module);
void bind_tensor(py::module_& module);
void bind_communicator(py::module_& module);
void bind_shard(py::module_& module);
void bind_region(py::module_& module);
void bind_guard(py::module_& module);
void bind_rules(py::module_& module);
void bind_slots(py::module_& module);
void bind_optimizer(py::module_& module);
void bind_checkpoint(py::module_& module);
void bind_vocab(py::module_& module);
void bind_head(py::module_& module);
void bind_fingerprint(py::module_& module);
void bind_instances(py::module_& module);
void bind_interrupt(py::module_& module);
void bind_exit_status(py::module_& module);

// A shape, a start and a stop, and perhaps a box's offset and size.
using PartSpec =
    std::tuple<Shape, std::int64_t, std::int64_t, std::optional<std::pair<Shape, Shape>>>;
Part part_from(const PartSpec& spec);

// Both read a dict under torch's keys, in which a key that is missing keeps its default.
// Without an `algorithm` the group is frozen.
Rule rule_from(const char* call, const std::optional<std::string>& algorithm,
               const py::dict& options, std::int64_t group = -1);
GuardOptions guard_from(const char* call, const py::dict& options);

// Raises our TypeError, caused by `cause` and ending in its first line.
[[noreturn]] void raise_type_error(const std::string& message, py::error_already_set& cause);

// A short repr, for an error message.
std::string shown(py::handle object);

// A `__repr__` that shows these attributes.
inline auto repr_of(const std::vector<const char*>& names) {
  std::string fields;
  for (const char* name : names)
    fields += cat(fields.empty() ? "" : ", ", name, "={0.", name, "!r}");
  return [form = cat("{0.__class__.__name__}(", fields, ")")](py::handle self) {
    return py::str(form).format(self);
  };
}

// Puts our handler of Ctrl-C before the present one, unless it is there already.
void watch_interrupts();

template <class Body>
decltype(auto) without_gil(Body body) {
  const Unlocked unlocked;
  return body();
}

// Runs conversions that come before the ranks compare arguments, and makes all fail if they do.
template <class Body>
auto refusing(const std::optional<Communicator>& comm, Body body) {
  try {
    return body();
  } catch (const std::exception& error) {
    const std::string problem = error.what();
    if (comm) without_gil([&] { comm->refuse(problem); });
    throw;
  }
}

}  // namespace shardstep::python
