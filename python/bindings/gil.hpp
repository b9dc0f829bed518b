// Letting go of the GIL, and taking it on a thread that may outlive the interpreter.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

namespace shardstep::python {

// Releases the GIL while it lives.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

 private:
  PyThreadState* state_;
};

using Waits = pybind11::call_guard<Unlocked>;

// Holds an object whose last handle may go on any thread, or once the interpreter is gone.
std::shared_ptr<void> share(pybind11::object object);

}  // namespace shardstep::python
