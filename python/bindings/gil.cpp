#include "gil.hpp"

#include <unistd.h>

namespace shardstep::python {
namespace {

// Python before 3.14 ends a thread that asks for the GIL during shutdown by unwinding it, which
// aborts the process when it meets a destructor. Such a thread sleeps instead, as in later
// versions.
template <class Take>
auto take_or_sleep(Take take) noexcept {
  try {
    return take();
  } catch (...) {
    while (true) pause();
  }
}

}  // namespace

Unlocked::~Unlocked() {
  take_or_sleep([this] { PyEval_RestoreThread(state_); });
}

std::shared_ptr<void> share(pybind11::object object) {
  return {object.release().ptr(), [](void* held) {
            if (Py_IsInitialized() == 0) return;
            const PyGILState_STATE state = take_or_sleep([] { return PyGILState_Ensure(); });
            pybind11::handle(static_cast<PyObject*>(held)).dec_ref();
            PyGILState_Release(state);
          }};
}

}  // namespace shardstep::python
