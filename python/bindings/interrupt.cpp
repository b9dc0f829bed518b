// Python acts on Ctrl-C only between two calls, and a thread that waits for the GPU behind a
// stalled collective, in torch or here, stays inside one. So the watchdogs hear of it first.
#include <csignal>

#include "bindings.hpp"

namespace shardstep::python {
namespace {

void (*pythons_handler)(int) = nullptr;

void relay(int signal) {
  detail::interrupt_collectives();
  pythons_handler(signal);
}

}  // namespace

void relay_interrupts() {
  const py::module_ signal = py::module_::import("signal");
  if (!signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"))) return;
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  if ((action.sa_flags & SA_SIGINFO) != 0 || handler == SIG_DFL || handler == SIG_IGN) return;
  if (pythons_handler == nullptr) pythons_handler = handler;
  // Any other is `relay`, or may call it.
  if (handler != pythons_handler) return;
  action.sa_handler = relay;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace shardstep::python
