#include "bindings.hpp"

PYBIND11_MODULE(_core, module) {
  shardstep::python::bind_errors(module);
  shardstep::python::bind_build_info(module);
  shardstep::python::bind_tensor(module);
  shardstep::python::bind_communicator(module);
  shardstep::python::bind_shard(module);
  shardstep::python::bind_guard(module);
  shardstep::python::bind_rules(module);
  shardstep::python::bind_muon(module);
  shardstep::python::bind_optimizer(module);
  shardstep::python::bind_checkpoint(module);
  shardstep::python::bind_vocab(module);
  shardstep::python::bind_fingerprint(module);
  shardstep::python::bind_interrupt(module);
}
