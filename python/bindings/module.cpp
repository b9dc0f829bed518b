#include "bindings.hpp"

PYBIND11_MODULE(_core, module) {
  using namespace shardstep::python;
  bind_errors(module);
  bind_build_info(module);
  bind_tensor(module);
  bind_communicator(module);
  bind_shard(module);
  bind_region(module);
  bind_guard(module);
  bind_rules(module);
  bind_slots(module);
  bind_optimizer(module);
  bind_checkpoint(module);
  bind_vocab(module);
  bind_head(module);
  bind_fingerprint(module);
  bind_instances(module);
  bind_interrupt(module);
  bind_exit_status(module);
}
