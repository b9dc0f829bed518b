// Python ignores what is raised while it exits, so a scheduler would take such a job for a success.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "bindings.hpp"

namespace shardstep::python {
namespace {

std::atomic<pid_t> failed = 0;  // A forked child does not inherit the failure.

// It runs after the interpreter has ended, so all of Python's own clean-up has been done.
void end_with_failure(int status, void* /*unused*/) {
  if (status != 0 || failed != getpid()) return;
  std::fflush(nullptr);
  _exit(EXIT_FAILURE);
}

void fail_at_exit() {
  if (failed.exchange(getpid()) == 0) on_exit(end_with_failure, nullptr);
}

}  // namespace

void bind_exit_status(py::module_& module) { module.def("fail_at_exit", fail_at_exit); }

}  // namespace shardstep::python
