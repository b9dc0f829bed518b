// Ctrl-C. Python raises KeyboardInterrupt between any two calls, and only there. That is too soon
// for a method that has to make several, and never for a thread that waits for a stalled
// collective.
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <utility>

#include "bindings.hpp"

namespace shardstep::python {
namespace {

using Action = struct sigaction;

bool calls_a_function(const Action& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void (*pythons_handler)(int) = nullptr;

void relay(int signal) {
  detail::interrupt_collectives();
  pythons_handler(signal);
}

// A context manager that keeps one SIGINT back until its end. A second goes through at once.
// Python acts on signals in the main thread alone, so elsewhere it does nothing.
class HeldInterrupt {
 public:
  HeldInterrupt() = default;
  HeldInterrupt(const HeldInterrupt&) = delete;
  HeldInterrupt& operator=(const HeldInterrupt&) = delete;
  ~HeldInterrupt() { release(); }  // An earlier signal may come between `enter` and the block.

  static bool active() { return process != 0; }

  void enter() {
    if (!on_main_thread() || active()) return;
    sigaction(SIGINT, nullptr, &displaced);
    if (!calls_a_function(displaced)) return;
    process = getpid();
    outermost_ = true;
    Action action = displaced;
    action.sa_flags &= ~SA_SIGINFO;
    action.sa_handler = hold;
    sigaction(SIGINT, &action, nullptr);
  }

  void exit(const py::args& /*error*/) {
    if (release() && PyErr_CheckSignals() != 0) throw py::error_already_set();
  }

  // Has Python act now on a signal that is held.
  static void deliver() {
    if (!on_main_thread() || !held.exchange(false)) return;
    PyErr_SetInterrupt();
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }

 private:
  // Returns whether it has passed on a signal.
  bool release() {
    if (!std::exchange(outermost_, false)) return false;
    Action found{};
    sigaction(SIGINT, &displaced, &found);
    if (found.sa_handler != hold) sigaction(SIGINT, &found, nullptr);  // It was set meanwhile.
    process = 0;
    return held.exchange(false) && std::raise(SIGINT) == 0;
  }

  static bool on_main_thread() {
    thread_local const bool answer = gettid() == getpid();
    return answer;
  }

  static void hold(int signal) {
    if (getpid() == process && !held.exchange(true)) {
      if (displaced.sa_handler == relay) detail::interrupt_collectives();
      return;
    }
    held = false;
    sigaction(signal, &displaced, nullptr);
    static_cast<void>(std::raise(signal));
  }

  static inline Action displaced{};
  static inline std::atomic<pid_t> process = 0;  // The one that holds, and not a child of it.
  static inline std::atomic<bool> held = false;
  bool outermost_ = false;
};

}  // namespace

void relay_interrupts() {
  const py::module_ signal = py::module_::import("signal");
  if (!signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"))) return;
  Action action{};
  sigaction(SIGINT, nullptr, &action);
  if ((action.sa_flags & SA_SIGINFO) != 0 || !calls_a_function(action)) return;
  if (HeldInterrupt::active()) return;
  if (pythons_handler == nullptr) pythons_handler = action.sa_handler;
  // Any other is `relay`, or may call it.
  if (action.sa_handler != pythons_handler) return;
  action.sa_handler = relay;
  sigaction(SIGINT, &action, nullptr);
}

void bind_interrupt(py::module_& module) {
  py::class_<HeldInterrupt>(module, "HeldInterrupt")
      .def(py::init())
      .def("__enter__", &HeldInterrupt::enter)
      .def("__exit__", &HeldInterrupt::exit)
      .def_static("deliver", &HeldInterrupt::deliver);
}

}  // namespace shardstep::python
