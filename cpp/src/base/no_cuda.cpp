// Stands in for the CUDA back end in a build without one.
#include "base/backend.hpp"
#include "shardstep/error.hpp"

namespace shardstep::cuda {
namespace {

constexpr const char* kNotBuilt =
    "this build of shardstep has no CUDA back end; reinstall it with nvcc on the PATH";

}  // namespace

Backend& backend(int /*index*/) { throw Error(kNotBuilt); }

int current_device() { throw Error(kNotBuilt); }

std::shared_ptr<Transport> nccl_transport(const NcclOptions& /*options*/) {
  throw Error(kNotBuilt);
}

std::string nccl_unique_id() { throw Error(kNotBuilt); }

int nccl_version() { throw Error(kNotBuilt); }

void push_range(const char* /*name*/) {}

void pop_range() {}

int major_version() { return 0; }

void describe(BuildInfo& info) { info.gpu_problem = kNotBuilt; }

}  // namespace shardstep::cuda
