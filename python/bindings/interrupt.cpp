// Ctrl-C. Python raises KeyboardInterrupt between any two calls, and only there. That is too soon
// for a method that has to make several, and never for a thread that waits for a stalled
// collective. One handler, which stays in front of Python's, sees to both.
#include "base/interrupt.hpp"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <utility>

#include "bindings.hpp"

namespace shardstep::python {
namespace {

using Action = struct sigaction;

Action behind_ours{};
std::atomic<bool> ends_waits = false;  // False if the program handles the signal itself.
std::atomic<pid_t> holder = 0;         // The process that holds signals back, and not its child.
std::atomic<bool> held = false;
std::atomic<bool> passing_on = false;

void on_interrupt(int signal, siginfo_t* info, void* context) {
  if (ends_waits) last_interrupt = std::chrono::steady_clock::now();
  if (holder == getpid() && !passing_on && !held.exchange(true)) return;
  held = false;
  // A handler that another library once put in front of ours calls ours in turn.
  if (passing_on.exchange(true)) {
    PyErr_SetInterrupt();
    return;
  }
  if ((behind_ours.sa_flags & SA_SIGINFO) != 0) {
    behind_ours.sa_sigaction(signal, info, context);
  } else {
    behind_ours.sa_handler(signal);
  }
  passing_on = false;
}

bool on_main_thread() {
  thread_local const bool answer = gettid() == getpid();
  return answer;
}

// A context manager that keeps one SIGINT back until its end. A second goes through at once.
// Python acts on signals in the main thread alone, so elsewhere it does nothing.
class HeldInterrupt {
 public:
  HeldInterrupt() = default;
  HeldInterrupt(const HeldInterrupt&) = delete;
  HeldInterrupt& operator=(const HeldInterrupt&) = delete;
  ~HeldInterrupt() { release(); }  // An earlier signal may come between `enter` and the block.

  void enter() {
    if (!on_main_thread() || holder != 0) return;
    watch_interrupts();
    holder = getpid();
    outermost_ = true;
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
    holder = 0;
    return held.exchange(false) && std::raise(SIGINT) == 0;
  }

  bool outermost_ = false;
};

}  // namespace

void watch_interrupts() {
  Action action{};
  sigaction(SIGINT, nullptr, &action);
  if (action.sa_sigaction == on_interrupt) return;
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
  const py::module_ signal = py::module_::import("signal");
  ends_waits = signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
  behind_ours = action;
  action.sa_flags |= SA_SIGINFO;
  action.sa_sigaction = on_interrupt;
  sigaction(SIGINT, &action, nullptr);
}

void bind_interrupt(py::module_& module) {
  py::class_<HeldInterrupt>(module, "HeldInterrupt")
      .def(py::init())
      .def("__enter__", &HeldInterrupt::enter)
      .def("__exit__", &HeldInterrupt::exit)
      .def_static("deliver", &HeldInterrupt::deliver);
  module.def("stop_waiting_for_ranks", stop_waiting_for_ranks);
}

}  // namespace shardstep::python
